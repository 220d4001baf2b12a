"""Decisions, Bayes factors and empirical Bayes from the draws of any PyMC model.

The public names are listed in `__init__.pyi`, and load on first use: deciding from stored draws
imports neither PyMC nor matplotlib.
"""

from importlib.metadata import version

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("pmdecide")
