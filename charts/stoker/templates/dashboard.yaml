{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
{{- $name := include "stoker.fullname" $ }}
{{- $pool := printf "%s/%s" $.Release.Namespace $name }}
{{- /* Each release has a uid, a title and a file name of its own, or Grafana would keep only one of them. */}}
{{- $dashboard := $.Files.Get "files/dashboard.json" | mustFromJson }}
{{- $_ := set $dashboard "uid" (printf "stoker-%s" (sha256sum $pool | trunc 16)) }}
{{- $_ := set $dashboard "title" (printf "Stoker (%s)" $pool) }}
{{- range $dashboard.templating.list }}
{{- if eq .name "job" }}{{ $_ := set . "current" (dict "text" $pool "value" $pool) }}{{ end }}
{{- end }}
{{- $own := dict "name" (printf "%s-dashboard" $name) "labels" (.labels | default dict) }}
{{- with .annotations }}{{ $_ := set $own "annotations" . }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- mergeOverwrite (include "stoker.metadata" $ | fromYaml) $own | toYaml | nindent 2 }}
data:
  {{ $dashboard.uid }}.json: {{ toJson $dashboard | quote }}
{{- end }}
{{- end }}
