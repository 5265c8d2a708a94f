{{- with .Values.podDisruptionBudget }}
{{- /* A drain leaves a DaemonSet's pods alone. */}}
{{- if and .enabled (not (include "stoker.perNode" $)) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "stoker.metadata" $ | nindent 2 }}
spec:
  {{- if has (toJson .minAvailable) (list "null" "\"\"") }}
  maxUnavailable: {{ required "podDisruptionBudget needs maxUnavailable or minAvailable" .maxUnavailable | toJson }}
  {{- else }}
  minAvailable: {{ toJson .minAvailable }}
  {{- end }}
  {{- /* A pod whose preload fails must not hold up a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "stoker.selectorLabels" $ | nindent 6 }}
{{- end }}
{{- end }}
