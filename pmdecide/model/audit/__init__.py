"""Whether `model.logp()` is a normalised density, and by how much it is not.

Each variable is held against an allow-list. Where its mass differs from 1 by a known amount, that
is divided out. Where it does not, the variable is marked so that its mass gets estimated.
"""

from pmdecide.model.audit.distribution import improper_variables

__all__ = ["improper_variables"]
