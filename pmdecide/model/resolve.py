"""Find the PyMC model that a call refers to."""

from typing import Any

import pymc as pm

from pmdecide.errors import InputError


def is_bambi(model: Any) -> bool:
    """Told by its classes' modules, so that Bambi need not be installed."""
    return any(cls.__module__.partition(".")[0] == "bambi" for cls in type(model).__mro__)


def given_or_context(model: Any) -> Any:
    """The PyMC or Bambi model that was passed, or else the one whose `with` block we are in."""
    if model is None:
        model = pm.Model.get_context(error_if_none=False)
    if model is None:
        raise InputError("No model was given. Pass model=..., or call inside `with model:`.")
    if not is_bambi(model) and not hasattr(model, "free_RVs"):
        raise InputError(f"model must be a PyMC or Bambi model, not a {type(model).__name__}.")
    return model


def pymc_model(model: Any) -> Any:
    """The PyMC model itself, or the one that a Bambi model has built."""
    model = given_or_context(model)
    if not is_bambi(model):
        return model
    if model.backend is None:
        raise InputError("This Bambi model is not built. Call its fit() or build() first.")
    return model.backend.model
