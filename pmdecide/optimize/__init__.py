"""Searches for the least of a function that is known by its values alone."""
