# Two small workers for a trial cluster with 2 cores and 4 GiB, such as kind or minikube. Kubernetes itself asks for
# about one core there, and this leaves room for an upgrade's third pod, `helm test` and the examples' trainers.
replicaCount: 2

resources:
  requests:
    cpu: 200m
    memory: 384Mi
  limits:
    memory: 1Gi

tmpSizeLimit: 2Gi
minReadySeconds: 2
