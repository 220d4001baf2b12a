"""Find the PyMC model that a call refers to."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any

import pymc as pm

from pmdecide.errors import InputError


def _is_from(package: str, model: Any) -> bool:
    """Told by its classes' modules, so that the package need not be installed."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(model).__mro__)


def is_bambi(model: Any) -> bool:
    return _is_from("bambi", model)


def is_marketing_mix(model: Any) -> bool:
    return _is_from("pymc_marketing", model) and hasattr(model, "channel_columns")


def given_or_context(model: Any) -> Any:
    """The PyMC or Bambi model that was passed, or else the one whose `with` block we are in."""
    if model is None:
        model = pm.Model.get_context(error_if_none=False)
    if model is None:
        raise InputError("No model was given. Pass model=..., or call inside `with model:`.")
    if _is_from("pymc_marketing", model):
        if (built := getattr(model, "model", None)) is None:
            raise InputError(f"This {type(model).__name__} has not been built. Fit it first.")
        model = built
    if not is_bambi(model) and not hasattr(model, "free_RVs"):
        raise InputError(
            f"model must be a PyMC or Bambi model, or one of pymc-marketing, not a "
            f"{type(model).__name__}."
        )
    # A Bambi model is not built if it is new, or its priors were set after its last build.
    return built_alone(copy(model)) if is_bambi(model) and not model.built else model


def built_alone(model: Any) -> Any:
    """A Bambi model, once it has been built."""
    # PyMC's context is per thread. In this one, the variables would join any enclosing model.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(model.build).result()
    return model


def pymc_model(model: Any) -> Any:
    """The PyMC model itself, or the one that a Bambi model has built."""
    model = given_or_context(model)
    return model.backend.model if is_bambi(model) else model
