{{- if .Values.rbac.create }}
{{- $metadata := set (include "stoker.metadata" . | fromYaml) "name" (include "stoker.roleName" .) | toYaml }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "stoker.roleName" . | quote }}
subjects:
  {{- with .Values.rbac.subjects }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- range include "stoker.trainerNamespaces" . | fromJsonArray }}
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: "system:serviceaccounts:{{ . }}"
  {{- end }}
  {{- end }}
{{- end }}
