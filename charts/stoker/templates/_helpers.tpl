{{/*
`helm upgrade --reuse-values` passes over values.yaml. So no template may rely on the default of a value that an
earlier release lacked.
*/}}

{{- define "stoker.name" -}}
{{ default .Chart.Name .Values.nameOverride }}
{{- end }}

{{- define "stoker.fullname" -}}
{{- $name := include "stoker.name" . }}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- default $joined .Values.fullnameOverride | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* They select the workers, and not the pod of `helm test`. */}}
{{- define "stoker.selectorLabels" -}}
app.kubernetes.io/name: {{ include "stoker.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: worker
{{- end }}

{{- define "stoker.labels" -}}
{{- $labels := dict
  "helm.sh/chart" (printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_")
  "app.kubernetes.io/version" .Chart.AppVersion
  "app.kubernetes.io/managed-by" .Release.Service }}
{{- merge (include "stoker.selectorLabels" . | fromYaml) $labels (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "stoker.metadata" -}}
name: {{ include "stoker.fullname" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "stoker.labels" . | nindent 2 }}
{{- end }}

{{- define "stoker.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}{{ else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- define "stoker.serviceAccountName" -}}
{{- with .Values.serviceAccount }}
{{- .name | default (ternary (include "stoker.fullname" $) "default" (not (not .create))) }}
{{- end }}
{{- end }}

{{- define "stoker.secretName" -}}
{{ .Values.existingSecret | default (include "stoker.fullname" .) }}
{{- end }}

{{- define "stoker.secretKey" -}}
{{ if .Values.existingSecret }}{{ .Values.existingSecretKey }}{{ else }}token{{ end }}
{{- end }}

{{/* A trainer that lacks the permission derives this name from the Service's, to show it. */}}
{{- define "stoker.roleName" -}}
{{ include "stoker.fullname" . }}-discovery
{{- end }}

{{/* A JSON list. */}}
{{- define "stoker.trainerNamespaces" -}}
{{ prepend (.Values.allowedNamespaces | default list) .Release.Namespace | uniq | toJson }}
{{- end }}

{{- define "stoker.dnsAddress" -}}
dns://{{ include "stoker.fullname" . }}.{{ .Release.Namespace }}.svc:{{ int .Values.ports.control }}
{{- end }}

{{- define "stoker.address" -}}
{{- if include "stoker.perNode" . }}ipc://{{ include "stoker.socketFolder" . }}/socket
{{- else if .Values.rbac.create }}k8s://{{ .Release.Namespace }}/{{ include "stoker.fullname" . }}
{{- else }}{{ include "stoker.dnsAddress" . }}
{{- end }}
{{- end }}

{{/* What the workers' pods and the test's have in common: who they run as, and where. */}}
{{- define "stoker.podPlacement" -}}
serviceAccountName: {{ include "stoker.serviceAccountName" . | quote }}
enableServiceLinks: false
{{- $fields := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName" "schedulerName" }}
{{- range $name, $value := set $fields "securityContext" .Values.podSecurityContext }}
{{- if $value }}
{{ dict $name $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}
