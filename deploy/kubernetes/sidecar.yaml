# vLLM with the proxy in the same pod. Set the proxy's image and the model, then `kubectl apply -f` this file.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  replicas: 1
  strategy: # The old pod stops first. By default the new one would wait for a second GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2000 # longer than the engine's startup probe, so a slow start is not a failed rollout
  selector:
    matchLabels: {app.kubernetes.io/name: model}
  template:
    metadata:
      labels: {app.kubernetes.io/name: model}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT, which vLLM reads
      terminationGracePeriodSeconds: 45 # the engine's sleep, then time for it to stop
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: registry.example.com/toolcall-proxy:0.2.0
          # Add "--pass-routes, all" for the engine's embeddings, completions, tokenizer and metrics.
          args: [--backend-url, "http://127.0.0.1:8000", --log-format, json]
          env:
            - name: TOOLCALL_PROXY_API_KEY
              valueFrom:
                secretKeyRef: {name: model, key: api-key}
          ports:
            - {name: http, containerPort: 8090}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe: # follows the engine's /health, which the kubelet cannot reach
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop: # SIGTERM refuses new requests at once, so the pod has to leave the Service first
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 250m, memory: 192Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}

        - name: engine
          image: vllm/vllm-openai:v0.32.0 # runs as root
          args: # no tool or reasoning parser: the proxy reads the raw text
            - Qwen/Qwen3-0.6B
            - --host=127.0.0.1 # clients get in through the proxy
            - --port=8000
            - --enable-tokenizer-info-endpoint # hands the proxy the chat template
            - --enable-prompt-tokens-details # reports cached tokens
            - --enable-scale-out # takes images beside a rendered prompt
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: model, key: hf-token, optional: true}
          startupProbe:
            exec: &health # from inside, since it listens on loopback
              command: [python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health', timeout=8)"]
            timeoutSeconds: 10
            failureThreshold: 180 # half an hour to download and load the model
          livenessProbe: # the proxy's /ready only takes the pod out of service; this restarts a dead engine
            exec: *health
            timeoutSeconds: 10
          lifecycle:
            preStop: # outlasts the proxy's 5 s of sleep and 25 s of draining
              sleep: {seconds: 32}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /root/.cache/huggingface}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: models, persistentVolumeClaim: {claimName: model}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
# Keeps the downloaded model from one pod to the next.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model
spec:
  accessModes: [ReadWriteOnce] # Replicas on several nodes need ReadWriteMany.
  resources:
    requests: {storage: 20Gi} # more than the model's files
---
apiVersion: v1
kind: Service
metadata:
  name: model
spec:
  selector: {app.kubernetes.io/name: model}
  ports:
    - {name: http, port: 8090, targetPort: http}
