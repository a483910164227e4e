{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "proxy.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  {{- /* A rule with an empty `from` would admit everyone. */}}
  {{- with .Values.networkPolicy.from }}
  ingress:
    - from: {{ toJson . }}
      ports:
        - port: http
  {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- if include "valkey.enabled" $ }}
    - to:
        - podSelector:
            matchLabels:
              {{- include "valkey.selector" $ | nindent 14 }}
    {{- end }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
