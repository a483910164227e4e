{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "proxy.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
    {{- if .Values.serviceMonitor.backend.enabled }}
    {{- $settings := include "proxy.settings" . | fromYaml }}
    {{- if not (include "proxy.passedRoutes" . | fromJsonArray | has "/backend/metrics") }}
      {{- fail "serviceMonitor.backend needs /backend/metrics in config.pass_routes" }}
    {{- end }}
    {{- $key := .Values.serviceMonitor.backend.keySecret }}
    {{- if and (not $key) (include "proxy.makesKey" .) }}
      {{- $key = dict "name" (include "proxy.secretName" .) "key" "api-key" }}
    {{- else if and (not $key) $settings.api_key }}
      {{- fail "set serviceMonitor.backend.keySecret to a Secret that holds one of your API keys" }}
    {{- end }}
    {{- range $model := $settings.models | default (list dict) }}
    {{- $name := coalesce $model.served_model_name (get $model "served-model-name") $model.backend_model (get $model "backend-model") }}
    - port: http
      path: /backend/metrics
      interval: {{ $.Values.serviceMonitor.interval }}
      {{- with $name }}
      params: {model: [{{ quote . }}]}
      {{- end }}
      {{- with $key }}
      authorization:
        credentials: {{ toJson . }}
      {{- end }}
      relabelings: # Without a job of its own, this target's `up` would collide with the proxy's.
        - targetLabel: job
          replacement: {{ list (include "proxy.name" $) "backend" $name | compact | join "-" | quote }}
    {{- end }}
    {{- end }}
{{- end }}
