"""Models with their true values, for tests and benchmarks. Each module holds one family.

A true value comes from a closed form, from quadrature or from an outside reference, and never from
pmdecide.
"""
