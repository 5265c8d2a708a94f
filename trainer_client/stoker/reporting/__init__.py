"""In the trainer: counts, names the bottleneck, and puts waits and faults into words.

It may import `outputs` and the receiver's messages and gauges.
"""
