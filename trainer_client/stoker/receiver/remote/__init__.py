"""In the receiver: routes a loader's tasks to the workers of a cluster, and lands their results in the ring.

It may import `embedded`, `intake`, `scheduling`, `messages` and `gauges`, and none of them imports it.
"""
