{{- if .Values.ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $.Values.ingress.host }}]
      secretName: {{ . }}
  {{- end }}
  rules:
    - host: {{ required "set ingress.host" .Values.ingress.host | quote }}
      http:
        paths:
          {{- $exact := include "proxy.exactPaths" . | fromJsonArray }}
          {{- range concat (list "/v1" "/agent") $exact }}
          - path: {{ . }}
            pathType: {{ has . $exact | ternary "Exact" "Prefix" }}
            backend:
              service:
                name: {{ include "proxy.name" $ }}
                port: {name: http}
          {{- end }}
{{- end }}
