{{- if and (not .Values.existingSecret) (or (include "proxy.makesKey" .) (include "valkey.enabled" .)) }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "proxy.name" .) | dig "data" dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
data:
  {{- range $name, $needed := dict "api-key" (include "proxy.makesKey" .) "valkey-password" (include "valkey.enabled" .) }}
  {{- if $needed }}
  {{- /* An upgrade keeps the installed value. */}}
  {{ $name }}: {{ get $installed $name | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
  {{- end }}
{{- end }}
