"""Invertible maps from a standard normal to an approximation of a target, built from layers.

Inside this package, arrays are shaped (coordinates, points).
"""
