"""Move every tensor of a model at once.

flows       the pieces of all tensors, joined by who holds them and who wants them
routes      which rank sends each stretch of a flow, directly or by relay
schedule    what two ranks exchange, cut into rounds of messages
reductions  tensors with a Partial, which take ordinary plans
"""
