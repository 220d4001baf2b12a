"""The posterior over sub-models, each of which holds some coordinates of one target at a spike.

`frames` gives all sub-models common coordinates, `walk` moves chains within and between them,
`total` integrates a set of them, and `survey` runs these to a precision.
"""
