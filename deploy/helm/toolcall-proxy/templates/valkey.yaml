{{- if include "valkey.enabled" . }}
{{- $makesClaim := and .Values.valkey.storage (not .Values.valkey.existingClaim) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "valkey.metadata" . | nindent 2 }}
spec:
  strategy: {type: Recreate} # two at once would be two stores
  selector:
    matchLabels:
      {{- include "valkey.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "valkey.selector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ quote .Values.valkey.image }}
          command: [valkey-server]
          args:
            - --requirepass
            - $(VALKEY_PASSWORD)
            - --dir
            - /data
            - --appendonly
            - "yes"
            - --maxmemory
            - {{ quote .Values.valkey.maxMemory }}
            - --maxmemory-policy
            - allkeys-lru
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "proxy.secretName" . }}, key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
          resources: {{ toJson .Values.valkey.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          {{- if or $makesClaim .Values.valkey.existingClaim }}
          persistentVolumeClaim:
            claimName: {{ .Values.valkey.existingClaim | default (include "valkey.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- if $makesClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "valkey.metadata" . | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.valkey.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.valkey.storage }}}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "valkey.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "valkey.selector" . | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
---
# It holds users' text, so only the proxy may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "valkey.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "valkey.selector" . | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "proxy.selector" . | nindent 14 }}
      ports:
        - port: valkey
{{- end }}
