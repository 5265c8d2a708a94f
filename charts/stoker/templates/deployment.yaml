{{- include "stoker.checks" . -}}
{{- $selector := include "stoker.selectorLabels" . | fromYaml -}}
{{- $scratch := dict "/tmp" "stoker-tmp" "/home/stoker" "stoker-home" -}}
{{- range .Values.volumeMounts }}{{ $_ := unset $scratch (clean .mountPath) }}{{ end -}}
{{- /* USER is for libraries that ask for the name of a uid that the image does not know. */ -}}
{{- $env := dict "HOME" "/home/stoker" "USER" "stoker" -}}
{{- $rdma := .Values.rdma | default dict -}}
{{- range $name, $value := $rdma.ucx }}
{{- $_ := set $env $name (kindIs "string" $value | ternary $value (int64 $value)) }}
{{- end -}}
{{- range .Values.env }}{{ $_ := unset $env .name }}{{ end -}}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) -}}
{{- with $rdma.networks }}
{{- if hasKey $annotations "k8s.v1.cni.cncf.io/networks" }}
{{- fail "rdma.networks and podAnnotations both name secondary networks: list them all in one of the two" }}
{{- end }}
{{- $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (join "," .) }}
{{- end -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- with $rdma.resources }}
{{- $_ := set $resources "limits" (merge dict . ($resources.limits | default dict)) }}
{{- end -}}
{{- $security := deepCopy (.Values.securityContext | default dict) -}}
{{- if $rdma.ipcLock }}
{{- $capabilities := $security.capabilities | default dict }}
{{- $_ := set $capabilities "add" (append ($capabilities.add | default list) "IPC_LOCK" | uniq) }}
{{- $_ := set $security "capabilities" $capabilities }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  progressDeadlineSeconds: {{ int .Values.progressDeadlineSeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- /* Without the chart's version, so that a new one does not by itself cost the warm jobs. */}}
        {{- merge dict $selector (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "stoker.podPlacement" . | nindent 6 }}
      automountServiceAccountToken: {{ .Values.serviceAccount.automountToken | default false }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default (dict "matchLabels" $selector)) | toYaml | indent 10 | trim }}
        {{- end }}
      {{- end }}
      {{- with .Values.initContainers }}
      initContainers:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: worker
          image: {{ include "stoker.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: {{ toJson .Values.command }}
          args:
            - worker
            - --listen=tcp://{{ .Values.worker.listenHost | replace "::" "[::]" }}:{{ int .Values.ports.control }}
            - --data-port={{ int .Values.ports.data }}
            - --metrics-port={{ int .Values.ports.metrics }}
            {{- with include "stoker.executors" . }}
            - --executors={{ . }}
            {{- end }}
            {{- with include "stoker.jobMemory" . }}
            - --memory={{ . }}
            {{- end }}
            - --idle-seconds={{ int .Values.worker.idleSeconds }}
            - --drain-seconds={{ sub (int .Values.terminationGracePeriodSeconds) 5 }}
            {{- range .Values.preload }}
            - {{ printf "--preload=%s" . | quote }}
            {{- end }}
            {{- range .Values.worker.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.workingDir }}
          workingDir: {{ quote . }}
          {{- end }}
          env:
            - name: STOKER_TOKEN # or one from envFrom would take the place of the release's
              value: ""
            - name: STOKER_TOKEN_FILE
              value: /etc/stoker/token
            {{- range $name, $value := $env }}
            - name: {{ $name }}
              value: {{ quote $value }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            {{- range $name, $port := .Values.ports }}
            - name: {{ $name }}
              containerPort: {{ int $port }}
            {{- end }}
          {{- range $probe, $path := dict "startupProbe" "/healthz" "readinessProbe" "/readyz" "livenessProbe" "/healthz" }}
          {{ $probe }}:
            {{- merge (dict "httpGet" (dict "path" $path "port" "metrics")) (get $.Values $probe | default dict) | toYaml | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with $security }}
          securityContext:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - name: stoker-token
              mountPath: /etc/stoker
              readOnly: true
            {{- range $path, $name := $scratch }}
            - name: {{ $name }}
              mountPath: {{ $path }}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: stoker-token
          secret:
            secretName: {{ include "stoker.secretName" . | quote }}
            items:
              - key: {{ include "stoker.secretKey" . | quote }}
                path: token
        {{- range $scratch }}
        - name: {{ . }}
          emptyDir: {}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
