# The chart's defaults in release 0.1, which `helm upgrade --reuse-values` takes in place of today's.
image:
  repository: stoker
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
command: [dumb-init, --single-child, --, stoker]
workingDir: ""
replicaCount: 2
preload: []
resources:
  requests:
    cpu: "2"
    memory: 4Gi
  limits:
    memory: 4Gi
worker:
  executors: 0
  memoryPercent: 80
  idleSeconds: 21600
  listenHost: 0.0.0.0
  extraArgs: []
ports:
  control: 7070
  data: 7071
  metrics: 7072
rdma:
  resources: {}
  ipcLock: false
  networks: []
  ucx: {}
existingSecret: ""
existingSecretKey: token
allowedNamespaces: []
rbac:
  create: true
  subjects: []
networkPolicy:
  enabled: true
  extraFrom: []
  metricsFrom:
    - namespaceSelector: {}
serviceAccount:
  create: true
  name: ""
  annotations: {}
  automountToken: false
env: []
envFrom: []
volumes: []
volumeMounts: []
initContainers: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
startupProbe:
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
readinessProbe:
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 3
livenessProbe:
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
rollingUpdate:
  maxSurge: 25%
  maxUnavailable: 0
minReadySeconds: 10
progressDeadlineSeconds: 1800
terminationGracePeriodSeconds: 30
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
  minAvailable: ""
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
nodeSelector: {}
affinity: {}
tolerations: []
priorityClassName: ""
podLabels: {}
podAnnotations: {}
commonLabels: {}
nameOverride: ""
fullnameOverride: ""
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 70
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900
  keda:
    enabled: false
    prometheusAddress: ""
    targetUtilization: 80
    authenticationRef: {}
monitoring:
  podMonitor:
    enabled: false
    labels: {}
    interval: 15s
  prometheusRule:
    enabled: false
    labels: {}
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
    annotations: {}
tests:
  resources:
    requests:
      cpu: 100m
      memory: 512Mi
    limits:
      memory: 1Gi
