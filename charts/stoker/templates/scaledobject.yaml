{{- with .Values.autoscaling }}
{{- if and .enabled .keda.enabled }}
{{- $name := include "stoker.fullname" $ }}
{{- $pool := printf "{job=\"%s/%s\"}" $.Release.Namespace $name }}
{{- $autoscaler := dict }}
{{- with .behavior }}{{ $_ := set $autoscaler "behavior" . }}{{ end }}
{{- /*
The autoscaler of 0.1 lacks the annotation in hpa.yaml, so KEDA has to take it over. It is not always asked to,
since its own autoscaler would then keep the name that the chart's needs on the way back.
*/}}
{{- $old := dict }}
{{- if $.Release.IsUpgrade }}
{{- $old = lookup "autoscaling/v2" "HorizontalPodAutoscaler" $.Release.Namespace $name | dig "metadata" dict }}
{{- end }}
{{- if and $old (not $old.ownerReferences) (not (dig "annotations" "validations.keda.sh/hpa-ownership" "" $old)) }}
{{- $_ := set $autoscaler "name" $name }}
{{- end }}
{{- with .keda.podIdentity }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "stoker.metadata" $ | nindent 2 }}
spec:
  podIdentity:
    {{- toYaml . | nindent 4 }}
---
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "stoker.metadata" $ | nindent 2 }}
  {{- if $autoscaler.name }}
  annotations:
    scaledobject.keda.sh/transfer-hpa-ownership: "true"
  {{- end }}
spec:
  scaleTargetRef:
    name: {{ quote $name }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  {{- with $autoscaler }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- toYaml . | nindent 6 }}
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
        {{- /* KEDA refuses a pod identity that comes with a mode. */}}
        {{- with and .keda.authenticationRef (dig "authModes" "bearer" .keda) }}
        authModes: {{ quote . }}
        {{- end }}
        {{- range $key, $value := .keda.extraMetadata }}
        {{- if has $key (list "serverAddress" "query" "threshold" "ignoreNullValues" "authModes") }}
        {{- fail (printf "autoscaling.keda.extraMetadata cannot set %s, which the chart does" $key) }}
        {{- end }}
        {{ quote $key }}: {{ quote $value }}
        {{- end }}
      {{- with .keda.authenticationRef | default (and .keda.podIdentity (dict "name" $name)) }}
      authenticationRef:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- /* It still scales up while Prometheus is away. */}}
    - type: cpu
      metricType: Utilization
      metadata:
        containerName: worker
        value: {{ int .targetCPUUtilizationPercentage | quote }}
{{- end }}
{{- end }}
