{{- with .Values.autoscaling }}
{{- if and .enabled (not .keda.enabled) }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "stoker.metadata" $ | nindent 2 }}
  annotations:
    {{- /* An upgrade to KEDA makes the ScaledObject before it deletes this, and KEDA would refuse that. */}}
    validations.keda.sh/hpa-ownership: "false"
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "stoker.fullname" $ | quote }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: ContainerResource
      containerResource:
        container: worker
        name: cpu
        target:
          type: Utilization
          averageUtilization: {{ int .targetCPUUtilizationPercentage }}
  {{- with .behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
