"""The receiver's side of a cluster: finding workers, routing tasks to them, and reading their results.

One `stoker worker` is called a pod here, whether or not Kubernetes runs it.
"""
