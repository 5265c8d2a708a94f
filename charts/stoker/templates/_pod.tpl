{{/* The workers' pod, for the Deployment or the DaemonSet. */}}
{{- define "stoker.pod" -}}
{{- $perNode := include "stoker.perNode" . -}}
{{- $selector := include "stoker.selectorLabels" . | fromYaml -}}
{{- $scratch := dict "/tmp" "stoker-tmp" "/home/stoker" "stoker-home" -}}
{{- range .Values.volumeMounts }}{{ $_ := unset $scratch (clean .mountPath) }}{{ end -}}
{{- /* USER is for libraries that ask for the name of a uid that the image does not know. */ -}}
{{- $env := dict "HOME" "/home/stoker" "USER" "stoker" -}}
{{- /* A training image's "all" would bring in every GPU of the node. "void" would hide those asked for. */ -}}
{{- if not (toJson .Values.resources | contains "\"nvidia.com/") }}
{{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- end -}}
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
{{- /* Or the cluster autoscaler would keep the node for the sake of these volumes. */ -}}
{{- $disposable := values $scratch -}}
{{- range .Values.volumes }}
{{- if hasKey . "emptyDir" }}{{ $disposable = append $disposable .name }}{{ end }}
{{- end -}}
{{- with sortAlpha $disposable | join "," }}
{{- $_ := merge $annotations (dict "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" .) }}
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
metadata:
  labels:
    {{- /* Without the chart's version, so that a new one does not by itself cost the warm jobs. */}}
    {{- merge dict $selector (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "stoker.podPlacement" . | nindent 2 }}
  automountServiceAccountToken: {{ .Values.serviceAccount.automountToken | default false }}
  terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
  {{- if .Values.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- with .Values.affinity }}
  affinity:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with and (not $perNode) .Values.topologySpreadConstraints }}
  topologySpreadConstraints:
    {{- range . }}
    - {{ set (deepCopy .) "labelSelector" (.labelSelector | default (dict "matchLabels" $selector)) | toYaml | indent 6 | trim }}
    {{- end }}
  {{- end }}
  {{- if or $perNode .Values.initContainers }}
  initContainers:
    {{- if $perNode }}
    {{- include "stoker.socketOwner" . | nindent 4 }}
    {{- end }}
    {{- with .Values.initContainers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
  containers:
    - name: worker
      image: {{ include "stoker.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: {{ toJson .Values.command }}
      args:
        - worker
        - --listen=tcp://{{ .Values.worker.listenHost | replace "::" "[::]" }}:{{ int .Values.ports.control }}
        {{- if $perNode }}
        - --listen={{ include "stoker.address" . }}
        {{- end }}
        - --data-port={{ int .Values.ports.data }}
        - --metrics-port={{ int .Values.ports.metrics }}
        {{- with include "stoker.executors" . }}
        - --executors={{ . }}
        {{- end }}
        {{- with include "stoker.jobMemory" . }}
        - --memory={{ . }}
        {{- end }}
        {{- /* A worker of 0.1 would not start with either flag, so only values that 0.1 lacked give them. */}}
        {{- with include "stoker.jobDisk" . }}
        - --disk={{ . }}
        {{- end }}
        {{- if not (dig "shippedPackages" true .Values.worker) }}
        - --no-shipped-packages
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
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.envFrom }}
      envFrom:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        {{- range $name, $port := .Values.ports }}
        - name: {{ $name }}
          containerPort: {{ int $port }}
        {{- end }}
      {{- range $probe, $path := dict "startupProbe" "/healthz" "readinessProbe" "/readyz" "livenessProbe" "/healthz" }}
      {{ $probe }}:
        {{- merge (dict "httpGet" (dict "path" $path "port" "metrics")) (get $.Values $probe | default dict) | toYaml | nindent 8 }}
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- with $resources }}
      resources:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $security }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - name: stoker-token
          mountPath: /etc/stoker
          readOnly: true
        {{- if $perNode }}
        - name: stoker-socket
          mountPath: {{ include "stoker.socketFolder" . }}
        {{- end }}
        {{- range $path, $name := $scratch }}
        - name: {{ $name }}
          mountPath: {{ $path }}
        {{- end }}
        {{- with .Values.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- with .Values.extraContainers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  volumes:
    - name: stoker-token
      secret:
        secretName: {{ include "stoker.secretName" . | quote }}
        items:
          - key: {{ include "stoker.secretKey" . | quote }}
            path: token
    {{- if $perNode }}
    {{- include "stoker.socketVolume" . | nindent 4 }}
    {{- end }}
    {{- range $path, $name := $scratch }}
    - name: {{ $name }}
      {{- if and (eq $path "/tmp") $.Values.tmpSizeLimit }}
      emptyDir:
        sizeLimit: {{ toJson $.Values.tmpSizeLimit }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- end }}
    {{- with .Values.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
