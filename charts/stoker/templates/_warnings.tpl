{{/* For the notes: values that may work, and often do not. Each warning ends in an empty line. */}}
{{- define "stoker.warnings" -}}
{{- $values := .Values }}
{{- if and $values.autoscaling.keda.enabled (not (include "stoker.resource" (list . "cpu"))) -}}
WARNING: KEDA's CPU trigger needs resources.requests.cpu. Set it, unless a LimitRange does.

{{ end }}
{{- $limited := dig "limits" "ephemeral-storage" "" ($values.resources | default dict) }}
{{- range $mount := $values.volumeMounts }}
{{- range $values.volumes }}
{{- if and (eq (clean $mount.mountPath) "/tmp") (eq (toString .name) $mount.name) (.emptyDir | default dict).sizeLimit }}
{{- $limited = true }}
{{- end }}
{{- end }}
{{- end }}
{{- if and $limited (not $values.tmpSizeLimit) -}}
WARNING: the workers do not know the limit on their /tmp, so shipped packages may get a pod evicted.
Set tmpSizeLimit, once the image has Stoker 0.2 or later.

{{ end }}
{{- if and $values.hostNetwork (not (include "stoker.perNode" .)) (has (toString $values.rollingUpdate.maxUnavailable) (list "0" "0%")) -}}
WARNING: with hostNetwork a node holds one worker, so an upgrade waits for a spare node.
If there is none, set rollingUpdate.maxUnavailable to 1.

{{ end }}
{{- end }}
