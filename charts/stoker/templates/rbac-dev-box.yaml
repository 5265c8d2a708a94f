{{- with .Values.rbac.devBoxSubjects }}
{{- $name := printf "%s-dev-box" (include "stoker.fullname" $) }}
{{- $metadata := set (include "stoker.metadata" $ | fromYaml) "name" $name | toYaml }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [{{ include "stoker.fullname" $ | quote }}]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "stoker.secretName" $ | quote }}]
    verbs: [get]
  {{- /* A WebSocket is a `get`, for which newer API servers ask for `create` as well. */}}
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ quote $name }}
subjects:
  {{- toYaml . | nindent 2 }}
{{- end }}
