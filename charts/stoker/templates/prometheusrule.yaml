{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
{{- $pool := printf "%s/%s" $.Release.Namespace (include "stoker.fullname" $) }}
{{- $rules := $.Files.Get "files/alerts.yaml" | replace "POOL" $pool | replace "NAMESPACE" $.Release.Namespace }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- mergeOverwrite (include "stoker.metadata" $ | fromYaml) (dict "labels" (.labels | default dict)) | toYaml | nindent 2 }}
spec:
  {{- $rules | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
