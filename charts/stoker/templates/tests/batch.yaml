apiVersion: v1
kind: Pod
metadata:
  name: "{{ include "stoker.fullname" . }}-test"
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- $labels := set (include "stoker.labels" . | fromYaml) "app.kubernetes.io/component" "test" }}
    {{- merge $labels (.Values.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
    {{- merge $hook (.Values.podAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- include "stoker.podPlacement" . | nindent 2 }}
  {{- with dig "nodeAffinity" "" (.Values.affinity | default dict) }}
  affinity:
    nodeAffinity:
      {{- toYaml . | nindent 6 }}
  {{- end }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: trainer
      image: {{ include "stoker.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: {{ toJson .Values.command }}
      {{- /* It fetches batches from each worker, and checks their bytes. dns:// works in any image. */}}
      args: [connect, --timeout=30, {{ include "stoker.dnsAddress" . | quote }}]
      env:
        - name: STOKER_TOKEN
          valueFrom:
            secretKeyRef:
              name: {{ include "stoker.secretName" . | quote }}
              key: {{ include "stoker.secretKey" . | quote }}
        {{- $env := dict "HOME" "/tmp" "NVIDIA_VISIBLE_DEVICES" "void" }}
        {{- range .Values.env }}{{ $_ := unset $env .name }}{{ end }}
        {{- range $name, $value := $env }}
        - name: {{ $name }}
          value: {{ $value }}
        {{- end }}
        {{- with .Values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- with .Values.tests.resources }}
      resources:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.securityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - name: tmp
          mountPath: /tmp
  volumes:
    - name: tmp
      emptyDir: {}
