{{- with .Values.autoscaling }}
{{- if and .enabled .keda.enabled }}
{{- $pool := printf "{job=\"%s/%s\"}" $.Release.Namespace (include "stoker.fullname" $) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "stoker.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "stoker.fullname" $ | quote }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  {{- with .behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    - type: prometheus
      {{- /* The demand in percent of one pod's executors, so replicas = demand / threshold, however many are warm yet. */}}
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.keda.prometheusAddress is needed" .keda.prometheusAddress | quote }}
        query: >-
          100 * sum(rate(stoker_worker_demand_seconds_total{{ $pool }}[2m]))
          / avg(stoker_worker_executors{{ $pool }})
        threshold: {{ int .keda.targetUtilization | quote }}
        {{- /* No data is not "no demand": keep the warm pods. */}}
        ignoreNullValues: "false"
        {{- if .keda.authenticationRef }}
        authModes: bearer
      authenticationRef:
        {{- toYaml .keda.authenticationRef | nindent 8 }}
        {{- end }}
    {{- /* It still scales up while Prometheus is away. */}}
    - type: cpu
      metricType: Utilization
      metadata:
        containerName: worker
        value: {{ int .targetCPUUtilizationPercentage | quote }}
{{- end }}
{{- end }}
