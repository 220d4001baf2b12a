"""Posteriors with several modes that differ only in their labels, signs or orientation.

Chains mostly stay in one of these modes, and its mass is then a fraction of the whole. The density
is probed for such symmetries, and all their images are added up over one of them. They are
too many to be found one at a time, as `inference.modes` finds any others.

The searches rest on one fact. At a point that a symmetry leaves in place, the gradient is symmetric
too. So a few gradients at the most symmetric points rule out every symmetry of an ordinary model.
"""
