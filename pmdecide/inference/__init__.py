"""Sampling and integrating a density of which only values and gradients are known."""
