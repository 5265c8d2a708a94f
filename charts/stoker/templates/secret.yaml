{{- if not .Values.existingSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "stoker.fullname" .) | dig "data" "token" "" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
type: Opaque
data:
  token: {{ $kept | default (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
