# Values that turn on every option of the chart.
image: {tag: test, pullSecrets: [{name: registry}]}
config:
  drain-timeout: 90.5
  max_body_bytes: 67108864
  api_key: {apps: "${CLIENT_KEY}"}
  pass_routes: all
  models:
    - served_model_name: coder
      backend_url: http://vllm:8000
      backend_api_key: ${VLLM_KEY}
    - served_model_name: small
      backend_url: http://llamacpp:8080
      tool_call_parser: my_model
      chat_template: small.jinja
files:
  small.jinja: "  {{ messages }} <｜é｜>\n\n"
secretEnv:
  CLIENT_KEY: {name: keys, key: clients}
  VLLM_KEY: {name: keys, key: vllm}
env: {TOOLCALL_PROXY_WORKERS: 2, TOOLCALL_PROXY_MAX_CALL_CHARACTERS: 20000000}
podAnnotations: {team: models}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: spot, operator: Exists}]
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: other}}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: topology.kubernetes.io/zone
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {matchLabels: {app.kubernetes.io/name: toolcall-proxy}}
autoscaling: {enabled: true}
podDisruptionBudget: {enabled: true}
networkPolicy:
  enabled: true
  egress: [{to: [{podSelector: {matchLabels: {app: vllm}}}]}]
httpRoute: {enabled: true, parentRefs: [{name: public}], hostnames: [models.example.com]}
valkey: {enabled: true, existingClaim: store}
captures: {enabled: true, accessMode: ReadWriteMany, storageClass: nfs}
ingress: {enabled: true, className: traefik, host: models.example.com, tlsSecret: models-tls}
serviceMonitor: {enabled: true, labels: {release: prometheus}, backend: {enabled: true, keySecret: {name: keys, key: clients}}}
