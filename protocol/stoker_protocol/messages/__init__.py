"""The typed messages that Stoker's processes send each other. It imports only `limits` and
`version`, and no NumPy.

`orders`, `tasks` and `wire` cross the network, where releases meet during an upgrade. What travels is the
name of each class and the order of its fields. So a field is only ever added at the end, with a default, and
a peer passes over those that it does not know. A new type of message needs a new version of the wire.
"""
