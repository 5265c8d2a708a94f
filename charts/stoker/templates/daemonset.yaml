{{- if include "stoker.perNode" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
spec:
  minReadySeconds: {{ int .Values.minReadySeconds }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      {{- /* A new worker could not take the socket of one that still runs. */}}
      maxSurge: 0
      maxUnavailable: {{ .Values.perNode.maxUnavailable | default 1 | toJson }}
  selector:
    matchLabels:
      {{- include "stoker.selectorLabels" . | nindent 6 }}
  template:
    {{- include "stoker.pod" . | nindent 4 }}
{{- end }}
