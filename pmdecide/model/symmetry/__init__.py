"""Posteriors with several modes that differ only in their labels or signs.

Chains mostly stay in one of these modes, and its mass is then a fraction of the whole. The density
is probed for such symmetries, and all labellings are added up over one of them.
"""
