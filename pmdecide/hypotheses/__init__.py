"""Bayesian testing: atoms, regions, spike and slab, averaging, sensitivity and bounds."""
