# docs/kubernetes.md is the manual. values.schema.json refuses unknown keys.

# The trainers' Python minor version and libraries, and Stoker: see docker/.
image:
  repository: stoker
  # The chart's appVersion if empty.
  tag: ""
  # sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Each is {name: ...}.
imagePullSecrets: []

# How to run `stoker` in the image. The init reaps the processes that callbacks leave behind.
command: [dumb-init, --single-child, --, stoker]
# The image's own if empty. Relative paths start here, and `preload` finds modules here.
workingDir: ""

# Worker pods. Not used with autoscaling or perNode.
replicaCount: 2

# One worker on each node that `nodeSelector`, `affinity` and `tolerations` allow. Trainers on that node reach it
# over ipc://, through a hostPath volume, which the `baseline` Pod Security level forbids.
perNode:
  enabled: false
  # The node's folder for the socket. If empty: /run/stoker/NAMESPACE/NAME.
  hostPath: ""
  # Nodes that are upgraded at once, as a number or a percentage. Their trainers wait for the new worker.
  maxUnavailable: 1

# Jobs that each pod sets up before it is ready, and keeps, as "module:name".
preload: []

# These size each pod: one executor for each CPU, rounded up, and `worker.memoryPercent` of the memory for
# jobs. A limit counts where there is one, else the request.
resources:
  requests:
    cpu: "2"
    memory: 4Gi
  limits:
    memory: 4Gi

# The size limit of the emptyDir at /tmp, such as 10Gi, past which Kubernetes evicts the pod. Shipped code and
# packages then keep to `worker.diskPercent` of it. If you mount your own volume there, give its size.
# It needs an image of Stoker 0.2 or later.
tmpSizeLimit: ""

worker:
  # 0 follows `resources`. Callbacks that wait for storage want more executors than CPUs.
  executors: 0
  memoryPercent: 80
  # Of `tmpSizeLimit`. The rest is for the files that jobs write.
  diskPercent: 50
  # Trainers may send the packages that the image lacks. `false` needs an image of Stoker 0.2 or later. Older ones
  # take no packages anyway.
  shippedPackages: true
  # How long a job that is neither used nor preloaded stays warm.
  idleSeconds: 21600
  # "::" in an IPv6 cluster.
  listenHost: 0.0.0.0
  # Further flags for `stoker worker`.
  extraArgs: []

ports:
  control: 7070
  data: 7071
  # /metrics, /healthz and /readyz.
  metrics: 7072

# It is always headless, since a trainer dials each pod by the pod's own address.
service:
  labels: {}
  annotations: {}
  # As in a Service. In a dual-stack cluster, trainers use IPv4 if the Service has it.
  ipFamilyPolicy: ""
  ipFamilies: []
  # For `extraContainers`. Each is as in a Service: {name: proxy, port: 9090}.
  extraPorts: []

# For UCX over RDMA, with the image of docker/rdma: see docs/transports.md.
rdma:
  # From the device plugin, such as {rdma/hca: 1}. They are added to `resources`.
  resources: {}
  # Adds the capability, which the `baseline` Pod Security level forbids. It takes effect only as root.
  ipcLock: false
  # Secondary networks: NetworkAttachmentDefinitions for Multus, as "name" or "namespace/name".
  networks: []
  # Variables, such as {UCX_NET_DEVICES: "mlx5_0:1"}.
  ucx: {}

# The name of your own Secret with the token. If empty, the chart makes one and keeps it across upgrades.
# Set it under Argo CD, and wherever else `helm template` renders the chart: each render would make a new token.
existingSecret: ""
existingSecretKey: token

# Namespaces with trainers, beside the release's own. The NetworkPolicy lets their pods in, and their service
# accounts may watch for workers.
allowedNamespaces: []

rbac:
  # The Role that k8s:// needs, and its binding. dns:// needs neither.
  create: true
  # Bind only these, in place of all service accounts of those namespaces.
  # Each is as in a RoleBinding: {kind: ServiceAccount, name: trainer, namespace: vision}.
  subjects: []
  # Who may use the pool from outside the cluster, such as {kind: Group, name: vision}. They may read the token,
  # and forward ports to every pod of this namespace: see docs/dev-box.md.
  devBoxSubjects: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the control and data ports too, such as an ipBlock for trainers on the
  # host network.
  extraFrom: []
  # Further ports that the trainers may reach, such as a service mesh's: {port: 15008} for Istio's ambient mode.
  # Each is as in a NetworkPolicy, and may have `protocol` and `endPort`.
  extraPorts: []
  # Peers that may scrape the metrics port: by default any pod. An empty list admits nobody.
  metricsFrom:
    - namespaceSelector: {}

serviceAccount:
  create: true
  # If empty: the release's full name, or "default" without `create`.
  name: ""
  # For a cloud identity that reads the data.
  annotations: {}
  # Workers run their trainers' code, and need nothing from the Kubernetes API.
  automountToken: false

# As in a container or a pod. A mount at /tmp or /home/stoker takes the place of the chart's emptyDir.
# NVIDIA_VISIBLE_DEVICES is "void", unless `env` sets it or `resources` asks for NVIDIA's GPUs.
env: []
envFrom: []
volumes: []
volumeMounts: []
initContainers: []
# Containers beside the worker.
extraContainers: []

# Both pass the `restricted` Pod Security level. There is no fsGroup, which would chown a mounted data set.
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

# Start-up and liveness ask /healthz, which answers during set-up: a slow preload is never killed.
# Readiness asks /readyz.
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

# An old pod goes only once a new one is warm.
rollingUpdate:
  maxSurge: 25%
  maxUnavailable: 0
# How long a new pod is ready before an old one goes. Running trainers set up their jobs on it meanwhile, so
# raise it to the longest set-up that is not preloaded.
minReadySeconds: 10
# A rollout that makes no progress for this long is reported as failed. Keep it above the longest preload.
progressDeadlineSeconds: 1800
# A drain may take all of it but 5 seconds.
terminationGracePeriodSeconds: 30

podDisruptionBudget:
  enabled: true
  # A number or a percentage.
  maxUnavailable: 1
  # If set, it takes the place of maxUnavailable.
  minAvailable: ""

# One without a labelSelector gets that of the workers.
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
nodeSelector: {}
affinity: {}
tolerations: []
priorityClassName: ""
runtimeClassName: ""
schedulerName: ""
# Workers then listen on their nodes' addresses, so a node holds only one, and NetworkPolicy does not guard them.
# The `baseline` Pod Security level forbids it.
hostNetwork: false

podLabels: {}
podAnnotations: {}
# On every object.
commonLabels: {}
nameOverride: ""
fullnameOverride: ""

autoscaling:
  # A HorizontalPodAutoscaler on CPU, which needs metrics-server.
  enabled: false
  # The warm floor.
  minReplicas: 2
  maxReplicas: 10
  # Of `resources.requests.cpu`.
  targetCPUUtilizationPercentage: 70
  # A new pod costs a set-up, so keep pods through a validation pass or a restart of the trainer.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900
  keda:
    # With `autoscaling.enabled`: a KEDA ScaledObject on demand for executors, in place of that autoscaler.
    enabled: false
    # The URL of a Prometheus that scrapes the workers.
    prometheusAddress: ""
    # The percentage of executors in demand to aim for.
    targetUtilization: 80
    # For a Prometheus that wants credentials: {name: ..., kind: TriggerAuthentication}.
    authenticationRef: {}
    # What that holds, in KEDA's words, such as "basic" or "tls,bearer". Empty if it is a pod identity.
    authModes: bearer
    # For a cloud's Prometheus, in place of those two. As in a TriggerAuthentication: {provider: azure-workload}.
    podIdentity: {}
    # More settings of KEDA's Prometheus trigger, such as {awsRegion: eu-west-1}.
    extraMetadata: {}

monitoring:
  # These two need the Prometheus Operator. `labels` are what its Prometheus selects them by.
  podMonitor:
    enabled: false
    labels: {}
    interval: 15s
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
    annotations: {}

tests:
  # Of the pod that `helm test` runs.
  resources:
    requests:
      cpu: 100m
      memory: 512Mi
    limits:
      memory: 1Gi
