{{- if and .Values.captures.enabled (not .Values.captures.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
spec:
  accessModes: [{{ quote .Values.captures.accessMode }}]
  {{- with .Values.captures.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ required "set captures.storage or captures.existingClaim" .Values.captures.storage | quote }}}
{{- end }}
