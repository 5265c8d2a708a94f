{{/* Empty unless each node has a worker. */}}
{{- define "stoker.perNode" -}}
{{ if (.Values.perNode | default dict).enabled }}true{{ end }}
{{- end }}

{{/* Pods mount the folder and not the socket, since each new worker makes a new one. */}}
{{- define "stoker.socketFolder" -}}
/run/stoker
{{- end }}

{{- define "stoker.socketVolume" -}}
- name: stoker-socket
  hostPath:
    path: {{ .Values.perNode.hostPath | default (printf "/run/stoker/%s/%s" .Release.Namespace (include "stoker.fullname" .)) | quote }}
    type: DirectoryOrCreate
{{- end }}

{{/* The worker's uid, or nothing if that is left to the image. */}}
{{- define "stoker.user" -}}
{{- $user := "" }}
{{- range list .Values.podSecurityContext .Values.securityContext }}
{{- if hasKey (. | default dict) "runAsUser" }}{{ $user = int64 .runAsUser }}{{ end }}
{{- end }}
{{- $user }}
{{- end }}

{{/* The kubelet makes the folder for root alone, and no fsGroup applies to a hostPath. */}}
{{- define "stoker.socketOwner" -}}
- name: socket-owner
  image: {{ include "stoker.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  command: [chown, {{ include "stoker.user" . | quote }}, {{ include "stoker.socketFolder" . }}]
  workingDir: /
  env:
    - name: NVIDIA_VISIBLE_DEVICES
      value: void
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {cpu: 100m, memory: 64Mi}
  securityContext:
    runAsUser: 0
    runAsNonRoot: false
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
      add: [CHOWN]
  volumeMounts:
    - name: stoker-socket
      mountPath: {{ include "stoker.socketFolder" . }}
{{- end }}
