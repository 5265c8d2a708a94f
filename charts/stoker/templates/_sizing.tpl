{{/* A Kubernetes quantity, such as 1500m or 4Gi, as a number. */}}
{{- define "stoker.quantity" -}}
{{- $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15
  "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "Pi" 1125899906842624 }}
{{- $unit := toString . | regexFind "[A-Za-z]*$" }}
{{- mulf (toString . | trimSuffix $unit | float64) (get $units $unit) }}
{{- end }}

{{/* Of (list $ "cpu") or (list $ "memory"): the limit, else the request, else nothing. */}}
{{- define "stoker.resource" -}}
{{- $resources := (first .).Values.resources | default dict }}
{{- with dig "limits" (last .) "" $resources | default (dig "requests" (last .) "" $resources) }}
{{- include "stoker.quantity" . }}
{{- end }}
{{- end }}

{{/* Without a limit the worker could not tell its share from the whole node's, so the chart tells it. */}}
{{- define "stoker.executors" -}}
{{- with .Values.worker.executors | default (include "stoker.resource" (list . "cpu")) }}
{{- float64 . | ceil | int }}
{{- end }}
{{- end }}

{{- define "stoker.jobMemory" -}}
{{- with include "stoker.resource" (list . "memory") }}
{{- divf (mulf (float64 .) $.Values.worker.memoryPercent) 100 | int64 }}
{{- end }}
{{- end }}

{{- define "stoker.jobDisk" -}}
{{- with .Values.tmpSizeLimit }}
{{- divf (mulf (include "stoker.quantity" . | float64) ($.Values.worker.diskPercent | default 50)) 100 | int64 }}
{{- end }}
{{- end }}
