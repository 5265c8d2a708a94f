"""In the receiver: finds a cluster's workers, by DNS or Kubernetes. It may import `transports.base`."""
