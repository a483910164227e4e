{{- if .Values.httpRoute.enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
spec:
  parentRefs: {{ .Values.httpRoute.parentRefs | default nil | required "set httpRoute.parentRefs" | toJson }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
        - path: {type: PathPrefix, value: /agent}
        {{- range include "proxy.exactPaths" . | fromJsonArray }}
        - path: {type: Exact, value: {{ . }}}
        {{- end }}
      timeouts:
        request: {{ quote .Values.httpRoute.timeout }}
      backendRefs:
        - name: {{ include "proxy.name" . }}
          port: {{ .Values.service.port }}
{{- end }}
