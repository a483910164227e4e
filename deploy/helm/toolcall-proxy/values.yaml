image:
  repository: "" # required: build the Dockerfile and push it
  tag: "" # the chart's appVersion if empty
  pullPolicy: IfNotPresent
  pullSecrets: [] # such as [{name: registry}]

# The proxy's config file. It needs backend_url or models. The chart sets host and port.
# Unless you set a key or allow_anonymous, the chart makes a random key.
config:
  log_format: json

# Files to put beside the config file, by name. Each .toml file is loaded as a format,
# and config.chat_template may name a .jinja file.
files: {}

# Variables from existing Secrets. In `config`, a key, backend_url or store may be ${NAME} for any of them.
secretEnv: {}
#  TOOLCALL_PROXY_API_KEY: {name: proxy-keys, key: clients}
#  TOOLCALL_PROXY_BACKEND_API_KEY: {name: proxy-keys, key: backend}
#  HF_TOKEN: {name: hugging-face, key: token}

# Other variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# A Secret of your own with `api-key` and `valkey-password`, in place of the one with random values.
# Tools that only render the chart, such as Argo CD, need this: they would make new values each time.
existingSecret: ""

replicas: 2 # ignored with autoscaling

# For one worker, which uses up to one core. A CPU limit would only make streams stutter.
resources:
  requests: {cpu: 250m, memory: 192Mi}
  limits: {memory: 1Gi}

# Time for the pod to leave the Service before SIGTERM, after which it refuses new requests.
preStopSeconds: 5

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []

service:
  type: ClusterIP
  port: 8090

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  cpuPerPod: 600m # not a share of the request, since what runs out is the worker's one core

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

networkPolicy:
  enabled: false
  # Who may connect. Add the ingress controller and Prometheus if they are in other namespaces.
  from:
    - podSelector: {}
  # If there are rules here, the proxy reaches only these and DNS.
  egress: []

# For the Gateway API. This and `ingress` expose /v1, /agent and the routes in config.pass_routes.
# They never expose metrics or /ready.
httpRoute:
  enabled: false
  parentRefs: [] # required, such as [{name: public, namespace: gateways}]
  hostnames: []
  timeout: 0s # for a whole answer; 0s is none, where a gateway's default would cut a long stream

ingress:
  enabled: false
  className: ""
  host: "" # required
  tlsSecret: ""
  annotations: # for ingress-nginx, which is retired; another controller needs its own to the same effect
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "600"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m

# One Valkey pod as the store of all replicas, so that a conversation outlives a pod.
valkey:
  enabled: null # null is on, unless config.store or TOOLCALL_PROXY_STORE names another store
  image: valkey/valkey:8.1
  maxMemory: 512mb # the proxy evicts conversations before this is reached
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  storage: 2Gi # the size of its PersistentVolumeClaim; with "" there is none, and a new pod begins empty
  storageClass: "" # the cluster's default if empty
  existingClaim: "" # a claim of your own instead

# Saves each answer, with its prompt, on a volume at /captures, for `toolcall-proxy report`.
captures:
  enabled: false
  # Several replicas need ReadWriteMany. With any other mode, an upgrade stops the old pod before it starts the new one.
  accessMode: ReadWriteOnce
  storage: 2Gi # more than config.max_capture_bytes, past which the oldest captures are deleted
  storageClass: "" # the cluster's default if empty
  existingClaim: "" # a claim of your own instead; set accessMode to its mode

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {} # those that your Prometheus selects by
  backend: # Also scrape each model's engine through the proxy. It needs /backend/metrics in config.pass_routes.
    enabled: false
    keySecret: {} # one API key, such as {name: proxy-keys, key: prometheus}; by default the chart's own
