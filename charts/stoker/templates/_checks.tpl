{{/* The rules that involve several values, which values.schema.json cannot put into words. */}}
{{- define "stoker.checks" -}}
{{- $values := .Values }}
{{- if not (include "stoker.fullname" . | regexMatch "^[a-z][-a-z0-9]*$") }}
{{- fail "fullnameOverride is needed: the release's name cannot name a Service, which begins with a letter and has no dot" }}
{{- end }}
{{- if ne 3 (len (uniq (list (int $values.ports.control) (int $values.ports.data) (int $values.ports.metrics)))) }}
{{- fail "ports.control, ports.data and ports.metrics must differ" }}
{{- end }}
{{- $resources := $values.resources | default dict }}
{{- range $kind, $amounts := pick $resources "requests" "limits" }}
{{- if gt (include "stoker.quantity" ($amounts.cpu | default 1) | float64) 1024.0 }}
{{- fail (printf "resources.%s.cpu is over 1024, the most executors that a worker runs: is an m missing?" $kind) }}
{{- end }}
{{- if lt (include "stoker.quantity" ($amounts.memory | default "128Mi") | float64) 134217728.0 }}
{{- fail (printf "resources.%s.memory is under 128Mi, in which no worker runs: is its unit Mi or Gi?" $kind) }}
{{- end }}
{{- end }}
{{- range $name := list "cpu" "memory" }}
{{- $request := dig "requests" $name 0 $resources | include "stoker.quantity" | float64 }}
{{- if gt $request (include "stoker.resource" (list $ $name) | float64) }}
{{- fail (printf "resources.requests.%s is above resources.limits.%s: set both" $name $name) }}
{{- end }}
{{- end }}
{{- with $values.tmpSizeLimit }}
{{- $size := include "stoker.quantity" . | float64 }}
{{- if lt $size 16777216.0 }}
{{- fail "tmpSizeLimit is under 16Mi, too little for shipped code: is its unit Mi or Gi?" }}
{{- end }}
{{- if gt $size (dig "limits" "ephemeral-storage" . $resources | include "stoker.quantity" | float64) }}
{{- fail "tmpSizeLimit is above resources.limits.ephemeral-storage, at which the pod would be evicted first" }}
{{- end }}
{{- end }}
{{- if include "stoker.perNode" . }}
{{- if $values.autoscaling.enabled }}
{{- fail "perNode.enabled and autoscaling.enabled cannot both be set: the nodes decide the number of workers" }}
{{- end }}
{{- if not (include "stoker.user" .) }}
{{- fail "perNode.enabled needs podSecurityContext.runAsUser, who is to own the socket's folder" }}
{{- end }}
{{- end }}
{{- range $values.extraContainers }}
{{- if eq (toString .name) "worker" }}
{{- fail "extraContainers cannot have one named worker, which is the chart's own" }}
{{- end }}
{{- end }}
{{- range ($values.service | default dict).extraPorts }}
{{- $extra := . }}
{{- range $name, $port := $values.ports }}
{{- if or (eq $name $extra.name) (eq (int $port) (int $extra.port)) }}
{{- fail (printf "service.extraPorts repeats the name or the number of ports.%s" $name) }}
{{- end }}
{{- end }}
{{- end }}
{{- with $values.rollingUpdate }}
{{- if and (has (toString .maxSurge) (list "0" "0%")) (has (toString .maxUnavailable) (list "0" "0%")) }}
{{- fail "rollingUpdate.maxSurge and rollingUpdate.maxUnavailable cannot both be 0" }}
{{- end }}
{{- end }}
{{- if le (int $values.progressDeadlineSeconds) (int $values.minReadySeconds) }}
{{- fail "progressDeadlineSeconds must be above minReadySeconds" }}
{{- end }}
{{- with $values.autoscaling }}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- /* 0.1 let KEDA do without, as it can under a LimitRange. So an upgrade gets a warning in the notes. */}}
{{- if and .enabled (not (and .keda.enabled $.Release.IsUpgrade)) (not (include "stoker.resource" (list $ "cpu"))) }}
{{- fail "autoscaling.enabled needs resources.requests.cpu, of which its target is a percentage" }}
{{- end }}
{{- if and .keda.enabled (not .enabled) }}
{{- fail "autoscaling.keda.enabled needs autoscaling.enabled" }}
{{- end }}
{{- if and .keda.podIdentity .keda.authenticationRef }}
{{- fail "autoscaling.keda.podIdentity and autoscaling.keda.authenticationRef cannot both be set" }}
{{- end }}
{{- end }}
{{- range $name, $_ := include "stoker.selectorLabels" . | fromYaml }}
{{- range $value := list "podLabels" "commonLabels" }}
{{- if hasKey (get $values $value | default dict) $name }}
{{- fail (printf "%s cannot set %s, by which the workers are selected" $value $name) }}
{{- end }}
{{- end }}
{{- end }}
{{- with $values.existingSecret }}
{{- $marks := lookup "v1" "Secret" $.Release.Namespace . | dig "metadata" "annotations" dict }}
{{- if and (eq . (include "stoker.fullname" $)) (eq (get $marks "meta.helm.sh/release-name") $.Release.Name) (ne (get $marks "helm.sh/resource-policy") "keep") }}
{{- fail (printf "existingSecret names the Secret that this release made, which Helm would now delete. First run: kubectl --namespace %s annotate secret %s helm.sh/resource-policy=keep" $.Release.Namespace .) }}
{{- end }}
{{- end }}
{{- if regexMatch "[:@][^/]*$" $values.image.repository }}
{{- fail "image.repository ends in a tag or digest, which belongs in image.tag or image.digest" }}
{{- end }}
{{- range $values.env }}
{{- if has .name (list "STOKER_TOKEN" "STOKER_TOKEN_FILE") }}
{{- fail (printf "env cannot set %s: name a Secret in existingSecret" .name) }}
{{- end }}
{{- end }}
{{- end }}
