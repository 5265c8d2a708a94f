{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- mergeOverwrite (include "stoker.metadata" $ | fromYaml) (dict "labels" (.labels | default dict)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "stoker.selectorLabels" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      {{- with .interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        {{- /* The alerts, the dashboard and the autoscaler find this pool by it. */}}
        - action: replace
          targetLabel: job
          replacement: {{ printf "%s/%s" $.Release.Namespace (include "stoker.fullname" $) | quote }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_name]
          targetLabel: instance
{{- end }}
{{- end }}
