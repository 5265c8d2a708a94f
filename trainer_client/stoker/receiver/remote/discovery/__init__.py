"""In the receiver: finds a cluster's workers, by DNS, by Kubernetes or on this machine, and the way to pods.

It may import `transports.base` and the receiver's `messages`.
"""
