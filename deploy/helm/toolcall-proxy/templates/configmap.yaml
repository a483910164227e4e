apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "proxy.config" . | nindent 4 }}
  {{- range $name, $text := .Values.files }}
  {{- /* As JSON, since a template's last newline is part of the prompt. */}}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
