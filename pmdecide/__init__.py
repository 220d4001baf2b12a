"""Decisions, Bayes factors and empirical Bayes from the draws of any PyMC model.

The public names are listed in `__init__.pyi`, and load on first use: deciding from stored draws
imports neither PyMC nor matplotlib.
"""

from importlib.metadata import version
from typing import Any

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("pmdecide")


def __getattr__(name: str) -> Any:
    from pmdecide.arguments import published

    globals()[name] = found = published(_load(name), __name__)
    return found
