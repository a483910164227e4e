{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow # or a backend that is down would hold up a node's drain
  selector:
    matchLabels:
      {{- include "proxy.selector" . | nindent 6 }}
{{- end }}
