"""Decisions from draws: action sets, losses, criteria and the value of information."""

from pmdecide.decisions import losses

__all__ = ["losses"]
