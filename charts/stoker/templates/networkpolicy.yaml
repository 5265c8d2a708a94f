{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stoker.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ int .Values.ports.control }}
        - port: {{ int .Values.ports.data }}
        {{- with .Values.networkPolicy.extraPorts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: {{ include "stoker.trainerNamespaces" . }}
        {{- with .Values.networkPolicy.extraFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* A rule with an empty `from` would admit everybody. */}}
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports:
        - port: {{ int $.Values.ports.metrics }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
