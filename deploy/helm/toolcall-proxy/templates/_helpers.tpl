{{- define "proxy.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{ $name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "proxy.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "proxy.metadata" -}}
name: {{ include "proxy.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "proxy.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "valkey.name" -}}
{{ include "proxy.name" . | trunc 56 | trimSuffix "-" }}-valkey
{{- end }}

{{- define "valkey.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-valkey
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "valkey.metadata" -}}
name: {{ include "valkey.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "valkey.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "proxy.secretName" -}}
{{ .Values.existingSecret | default (include "proxy.name" .) }}
{{- end }}

{{/* The config file. Keys get one spelling, since the proxy takes two and the chart reads some of them. */}}
{{- define "proxy.config" -}}
{{- $config := dict "version" 1 }}
{{- range $key, $value := .Values.config }}
  {{- if not (kindIs "invalid" $value) }}
    {{- $_ := set $config (replace "-" "_" $key) $value }}
  {{- end }}
{{- end }}
{{- $formats := $config.format_file | default list }}
{{- $formats = ternary $formats (list $formats) (kindIs "slice" $formats) }}
{{- range $name, $_ := .Values.files }}
  {{- if hasSuffix ".toml" $name }}
    {{- $formats = append $formats $name }}
  {{- end }}
{{- end }}
{{- toYaml (set $config "format_file" (uniq $formats)) }}
{{- end }}

{{/* The config with the variables that override it. A value from a Secret reads as ${NAME}. */}}
{{- define "proxy.settings" -}}
{{- $settings := include "proxy.config" . | fromYaml }}
{{- range $name, $value := merge (dict) .Values.env .Values.secretEnv }}
  {{- if hasPrefix "TOOLCALL_PROXY_" $name }}
    {{- $value = ternary (printf "${%s}" $name) $value (hasKey $.Values.secretEnv $name) }}
    {{- $_ := set $settings (trimPrefix "TOOLCALL_PROXY_" $name | lower) $value }}
  {{- end }}
{{- end }}
{{- toYaml $settings }}
{{- end }}

{{/* The routes that pass_routes opens, as a JSON list. */}}
{{- define "proxy.passedRoutes" -}}
{{- $named := (include "proxy.settings" . | fromYaml).pass_routes | default list | join "," | lower | nospace | splitList "," }}
{{- $all := list "/v1/completions" "/v1/embeddings" "/v1/rerank" "/v1/score" "/rerank" "/tokenize" "/detokenize" "/backend/metrics" }}
{{- $open := list }}
{{- range $all }}
  {{- if or (has "all" $named) (has . $named) }}
    {{- $open = append $open . }}
  {{- end }}
{{- end }}
{{- toJson $open }}
{{- end }}

{{/* Those that the Ingress and the HTTPRoute must name beside /v1. The engine's metrics stay inside the cluster. */}}
{{- define "proxy.exactPaths" -}}
{{- $paths := list }}
{{- range include "proxy.passedRoutes" . | fromJsonArray }}
  {{- if not (regexMatch "^/(v1|backend)/" .) }}
    {{- $paths = append $paths . }}
  {{- end }}
{{- end }}
{{- toJson $paths }}
{{- end }}

{{/* These three give "true" or nothing. */}}
{{- define "proxy.makesKey" -}}
{{- $settings := include "proxy.settings" . | fromYaml }}
{{- if not (or (hasKey $settings "api_key") (has (toString $settings.allow_anonymous | lower) (list "true" "1"))) }}true{{ end }}
{{- end }}

{{- define "valkey.enabled" -}}
{{- $ownStore := hasKey (include "proxy.settings" . | fromYaml) "store" }}
{{- if ternary (not $ownStore) .Values.valkey.enabled (kindIs "invalid" .Values.valkey.enabled) }}true{{ end }}
{{- end }}

{{- define "captures.needOnePod" -}}
{{- if and .Values.captures.enabled (ne .Values.captures.accessMode "ReadWriteMany") }}true{{ end }}
{{- end }}
