# For a kube-prometheus-stack that was installed as the release "kube-prometheus-stack" in the namespace
# "monitoring". Its Prometheus takes only objects with the label of its own release: change these if yours differ.
monitoring:
  podMonitor:
    enabled: true
    labels:
      release: kube-prometheus-stack
  prometheusRule:
    enabled: true
    labels:
      release: kube-prometheus-stack
  dashboard:
    enabled: true
    labels:
      grafana_dashboard: "1"

networkPolicy:
  metricsFrom:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# Used once autoscaling.enabled and autoscaling.keda.enabled are set, which needs KEDA.
autoscaling:
  keda:
    prometheusAddress: http://kube-prometheus-stack-prometheus.monitoring.svc:9090
