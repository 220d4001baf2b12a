"""Decisions from draws: action sets, losses, criteria and the value of information."""
