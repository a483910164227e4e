{{- /* Refuses values that would not start, would lose conversations, or would show a password. Renders nothing. */}}
{{- $config := include "proxy.config" . | fromYaml }}
{{- $settings := include "proxy.settings" . | fromYaml }}

{{- if not (or $settings.backend_url $settings.models) }}
  {{- fail "set config.backend_url or config.models" }}
{{- end }}
{{- if and (hasKey $settings "api_key") (not $settings.api_key) }}
  {{- fail "api_key is empty; leave it out for a random key, or set config.allow_anonymous" }}
{{- end }}

{{- if and .Values.valkey.enabled (hasKey $settings "store") }}
  {{- fail "valkey.enabled and a store of your own exclude each other" }}
{{- end }}
{{- $replicas := ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- $sharedOrOff := regexMatch `(?i)://|^\$|^(off|none|false|no)$` (toString $settings.store) }}
{{- if and (gt $replicas 1) (not $sharedOrOff) (not (include "valkey.enabled" .)) }}
  {{- fail "each replica would have a store of its own; use the chart's Valkey, a redis:// store, or one replica" }}
{{- end }}

{{- if and .Values.captures.enabled (hasKey $settings "capture_dir") }}
  {{- fail "captures.enabled and a capture_dir of your own exclude each other" }}
{{- end }}
{{- if and (gt $replicas 1) (include "captures.needOnePod" .) }}
  {{- fail "several replicas cannot share the captures' volume; set captures.accessMode to ReadWriteMany, or use one replica" }}
{{- end }}

{{- range $table := concat ($config.models | default list) (list $config $settings) }}
  {{- range $key, $value := $table }}
    {{- $name := replace "-" "_" $key }}
    {{- $items := list }}
    {{- range ternary $value (dict "" $value) (and (eq $name "api_key") (kindIs "map" $value)) }}
      {{- $items = concat $items (ternary . (list .) (kindIs "slice" .)) }}
    {{- end }}
    {{- range compact $items }}
      {{- $isKey := and (has $name (list "api_key" "backend_api_key")) (not (regexMatch `^\$\{\w+\}$` (toString .))) }}
      {{- $hasLogin := regexMatch `(?i)://[^/]*@|[?&][^=]*(key|token|secret|password|sig)[^=]*=` (toString .) }}
      {{- if or $isKey (and (has $name (list "backend_url" "store")) $hasLogin) }}
        {{- fail (printf "%s would be readable outside a Secret; write ${NAME} in config, and add NAME to secretEnv" $key) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
