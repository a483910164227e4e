{{- $drain := include "proxy.config" . | fromYaml | dig "drain_timeout" 25 | ceil -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "proxy.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if include "captures.needOnePod" . }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod on another node cannot mount the volume beside the old one
    {{- else }}
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "proxy.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "proxy.selector" . | nindent 8 }}
      annotations:
        # Nothing in the pod sends SIGHUP, so a change has to replace the pods.
        checksum/config: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service's variables could be taken for settings
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds $drain 5 }} # the sleep, draining, and 5 s to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        {{- if .Values.captures.enabled }}
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each start would make every capture readable by the group
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- range $key, $value := pick .Values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: proxy
          image: "{{ required "set image.repository to an image that you built" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [--config=/etc/toolcall-proxy/config.yaml, --host=0.0.0.0, --port=8090]
          env:
            {{- if include "proxy.makesKey" . }}
            - name: TOOLCALL_PROXY_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "proxy.secretName" . }}, key: api-key}
            {{- end }}
            {{- if include "valkey.enabled" . }}
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "proxy.secretName" . }}, key: valkey-password}
            - name: TOOLCALL_PROXY_STORE
              value: redis://:$(VALKEY_PASSWORD)@{{ include "valkey.name" . }}:6379
            {{- end }}
            {{- if .Values.captures.enabled }}
            - name: TOOLCALL_PROXY_CAPTURE_DIR
              value: /captures
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - name: {{ $name }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
            {{- range $name, $secret := .Values.secretEnv }}
            - name: {{ $name }}
              valueFrom:
                secretKeyRef: {{ toJson $secret }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8090}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          {{- with .Values.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/toolcall-proxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.captures.enabled }}
            - {name: captures, mountPath: /captures}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "proxy.name" . }}
        - name: tmp # for the workers' metrics and downloaded templates
          emptyDir: {}
        {{- if .Values.captures.enabled }}
        - name: captures
          persistentVolumeClaim:
            claimName: {{ .Values.captures.existingClaim | default (include "proxy.name" .) | quote }}
        {{- end }}
