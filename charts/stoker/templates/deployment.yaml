{{- include "stoker.checks" . -}}
{{- if not (include "stoker.perNode" .) }}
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
      {{- include "stoker.selectorLabels" . | nindent 6 }}
  template:
    {{- include "stoker.pod" . | nindent 4 }}
{{- end }}
