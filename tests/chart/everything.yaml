# Each optional value that needs no custom resource and no privilege.
# Those that YAML could take for numbers must stay text.
image:
  repository: training
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullPolicy: Always
imagePullSecrets: [{name: registry}]
workingDir: "/app/a: b #c"
preload: ["data.sets:train", "data.sets:Validation.build"]
resources:
  requests: {cpu: 2500m, memory: 1.5Gi, ephemeral-storage: 1G}
tmpSizeLimit: 1G
worker:
  shippedPackages: false
  listenHost: "::"
  idleSeconds: 86400000
  extraArgs: ["--listen=ipc:///tmp/a: b #c"]
service:
  labels: {tier: "1"}
  annotations: {example.com/note: "a: b #c"}
  ipFamilyPolicy: PreferDualStack
  ipFamilies: [IPv4]
  extraPorts: [{name: proxy, port: 9090}]
existingSecret: "123"
existingSecretKey: "true"
allowedNamespaces: [vision, "2024"]
rbac:
  subjects: [{kind: ServiceAccount, name: trainer, namespace: vision}]
  devBoxSubjects: [{kind: Group, name: "007"}]
networkPolicy:
  extraPorts: [{port: 15008}, {port: 20000, endPort: 20100, protocol: TCP}]
  extraFrom: [{ipBlock: {cidr: 192.0.2.0/24}}]
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
serviceAccount:
  name: reader
  annotations: {example.com/role: "a: b #c"}
env:
  - {name: HOME, value: /data/home}
  - {name: NOTE, value: "{{ .Release.Name }}: \"no\"\n#"}
envFrom: [{secretRef: {name: bucket}}]
volumes:
  - {name: data, persistentVolumeClaim: {claimName: data}}
  - {name: fast, emptyDir: {medium: Memory}}
volumeMounts:
  - {name: data, mountPath: /data}
  - {name: fast, mountPath: /tmp/}
initContainers:
  - name: fetch
    image: fetcher:1
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
extraContainers:
  - name: proxy
    image: proxy:1
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
podSecurityContext: {supplementalGroups: [1000680000]}
readinessProbe: {periodSeconds: 7}
rollingUpdate: {maxSurge: 2, maxUnavailable: 10%}
terminationGracePeriodSeconds: 120
podDisruptionBudget: {minAvailable: 50%}
topologySpreadConstraints:
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 2, whenUnsatisfiable: DoNotSchedule}
nodeSelector: {pool: "1"}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: disk, operator: Exists}]}]
tolerations: [{key: spot, operator: Exists, effect: NoSchedule}]
priorityClassName: "1"
runtimeClassName: "2"
schedulerName: "3"
podLabels: {team: "007"}
podAnnotations: {example.com/note: "a: b #c"}
commonLabels: {cost-center: "1e3"}
autoscaling: {enabled: true, minReplicas: 3, maxReplicas: 9}
