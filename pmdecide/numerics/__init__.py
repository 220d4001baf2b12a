"""Algorithms on arrays and callables. Nothing here knows a modelling language."""
