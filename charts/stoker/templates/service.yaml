{{- $service := .Values.service | default dict }}
{{- /* A trainer that has no token looks for it there. */}}
{{- $token := dict "stoker.dev/token-secret" (include "stoker.secretName" .) "stoker.dev/token-key" (include "stoker.secretKey" .) }}
{{- $metadata := set (include "stoker.metadata" . | fromYaml) "annotations" $token }}
apiVersion: v1
kind: Service
metadata:
  {{- merge $metadata (pick $service "labels" "annotations") | toYaml | nindent 2 }}
spec:
  clusterIP: None
  {{- range $name, $value := pick $service "ipFamilyPolicy" "ipFamilies" }}
  {{- if $value }}
  {{ $name }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  selector:
    {{- include "stoker.selectorLabels" . | nindent 4 }}
  ports:
    {{- /* k8s:// dials the one named control. */}}
    {{- range $name, $port := .Values.ports }}
    - name: {{ $name }}
      port: {{ int $port }}
      targetPort: {{ $name }}
      appProtocol: {{ eq $name "metrics" | ternary "http" "tcp" }}
    {{- end }}
    {{- with $service.extraPorts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
