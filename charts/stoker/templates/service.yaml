apiVersion: v1
kind: Service
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
spec:
  clusterIP: None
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
