"""Parameters of a loss, known or uncertain. They join the draws as variables."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.labels import Layout
from pmdecide.decisions.mistakes import check_arguments
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import InputError
from pmdecide.streams import stream

WILLINGNESS = "willingness_to_pay"
"""The parameter of a net benefit, without which a verdict on it means nothing."""


def with_parameters(draws: xr.Dataset, parameters: Mapping[str, Any], seed: int) -> xr.Dataset:
    """Each uncertain parameter has a value of its own in each draw, independent of the rest."""
    shape = tuple(draws.sizes[dim] for dim in SAMPLE_DIMS)
    for name, given in parameters.items():
        if name in draws.variables:
            raise InputError(
                f"The parameter {name!r} has the name of a variable in the draws. Rename it."
            )
        rng = stream(seed, "parameter", str(name))
        values = _drawn(name, given, shape, rng)
        if values is not None:
            draws = draws.assign({name: (SAMPLE_DIMS, values)})
        elif isinstance(given, xr.DataArray):
            samples = Layout.of(draws, [dim for dim in given.dims if dim in draws.dims])
            draws = draws.assign({name: samples.ordered(given, f"the parameter {name!r}")})
        elif np.isscalar(given):
            draws = draws.assign({name: given})
    return draws


def is_uncertain(given: Any) -> bool:
    is_pymc = type(given).__module__.startswith("pytensor")
    is_listed = isinstance(given, list | tuple | Mapping) or (
        isinstance(given, np.ndarray) and given.ndim > 0
    )
    return bool(is_pymc or is_listed or hasattr(given, "rvs") or hasattr(given, "icdf"))


def _drawn(
    name: str, given: Any, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray | None:
    if not is_uncertain(given):
        return None
    try:
        if hasattr(given, "rvs"):
            values = given.rvs(size=shape, random_state=rng)
        elif hasattr(given, "icdf"):
            values = given.sample(shape, rng=rng)
        elif isinstance(given, Mapping):
            values = rng.choice(list(given), shape, p=list(given.values()))
        elif isinstance(given, list | tuple | np.ndarray):
            values = rng.choice(np.asarray(given), shape)
        else:
            from pmdecide.model.predict import draw_distribution

            values = draw_distribution(given, shape, rng)
        return np.asarray(values).reshape(shape)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The parameter {name!r} cannot be drawn ({error}). Give a number, a SciPy or PyMC "
            "distribution of one number, a list of equally likely values, or a dict of values and "
            "their probabilities."
        ) from error


def keywords(function: Callable[..., Any]) -> list[str]:
    """The names that a loss takes after the draws and the action."""
    try:
        found = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []
    return [p.name for p in found[2:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def bound(
    function: Callable[..., Any], parameters: Mapping[str, Any], noun: str
) -> Callable[..., Any]:
    """The loss with those parameters filled in that it takes by name."""
    names = [name for name in keywords(function) if name in parameters]
    check_arguments(function, noun, "draws", "action", **dict.fromkeys(names))
    if not names:
        return function
    drawn = [name for name in names if _is_in_draws(parameters[name])]
    known = {name: parameters[name] for name in names if name not in drawn}
    return lambda draws, action: function(draws, action, **known, **{n: draws[n] for n in drawn})


def _is_in_draws(given: Any) -> bool:
    return is_uncertain(given) or isinstance(given, xr.DataArray)
