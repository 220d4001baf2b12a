"""What a transform does to a prior: nothing, a restriction of its support, or worse."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import ancestors

from pmdecide.errors import ModelError
from pmdecide.model.audit.distribution import ON_A_SURFACE, Distribution, kinds
from pmdecide.model.space import Space
from pmdecide.streams import fixed_stream

# Transforms by the set that they map the real line onto.
_IMAGES = {
    "LogTransform": "positive",
    "LogExpM1": "positive",
    "LogOddsTransform": "unit",
    "IntervalTransform": "interval",
    "CircularTransform": "circle",
    "SimplexTransform": "simplex",
    "SumTo1": "simplex",
    "ZeroSumTransform": "zero sum",
    "CholeskyCovPacked": "packed factor",
    "CholeskyCorrTransform": "correlation factor",
    "CholeskyCovTransform": "covariance",
    "Ordered": "ordered",
}
_BOUNDS = {"positive": (0.0, np.inf), "unit": (0.0, 1.0), "circle": (-np.pi, np.pi)}
_ELEMENTWISE = {*_BOUNDS, "interval"}
_SURFACES = set(_IMAGES.values()) - _ELEMENTWISE - {"ordered"}


@dataclass(frozen=True)
class Restriction:
    """How a variable's transform departs from its default.

    Attributes
    ----------
    base
        The step that maps onto the support, or None.
    narrows
        Whether `base` may reach only part of the support.
    ordered
        Whether an ordering follows `base`.
    unknown
        Whether the transform is of the user's own making.
    """

    base: Any = None
    narrows: bool = False
    ordered: bool = False
    unknown: bool = False


def image(step: Any) -> str | None:
    return next((_IMAGES[kind] for kind in kinds(step) if kind in _IMAGES), None)


def steps_of(transform: Any) -> list[Any]:
    """From the constrained side outwards. A positive ordering reaches what log and order do."""
    if transform is None:
        return []
    if hasattr(transform, "transform_list"):
        return [step for part in transform.transform_list for step in steps_of(part)]
    if getattr(transform, "positive", False):
        return [transforms.log, transforms.ordered]
    return [transform]


def images_of(transform: Any) -> list[str | None]:
    return [image(step) for step in steps_of(transform)]


def default_transform(node: Any) -> Any:
    """Read from a scratch model, which is the public way to ask for it."""
    if "PartialObservedRV" in kinds(node.op):
        return None
    rv = node.clone().default_output()
    with warnings.catch_warnings(), pm.Model(model=None) as scratch:
        warnings.simplefilter("ignore")
        scratch.register_rv(rv, "x")
    return scratch.rvs_to_transforms[rv]


def restriction_of(distribution: Distribution) -> Restriction:
    """Raises ModelError where the transformed density means nothing."""
    steps = steps_of(distribution.model.rvs_to_transforms[distribution.rv])
    images = [image(step) for step in steps]
    if None in images:
        return Restriction(unknown=True)
    ordered = images[-1:] == ["ordered"]
    default = default_transform(distribution.node)
    _check_steps(distribution, images, image(default))
    base = steps[0] if len(steps) > ordered else None
    if image(base) == "zero sum" and len(_zero_sum_axes(base)) != len(_zero_sum_axes(default)):
        raise _surface_error(distribution.name, "zero sum")
    narrows = base is not None and not _same_image(base, default, distribution)
    if image(base) == "packed factor":
        narrows = image(default_transform(distribution.node.inputs[-1].owner)) != "positive"
    return Restriction(base, narrows, ordered)


def _zero_sum_axes(transform: Any) -> Any:
    return getattr(transform, "zerosum_axes", getattr(transform, "dims", ()))


def _check_steps(distribution: Distribution, images: list[Any], default: str | None) -> None:
    name = distribution.name
    if len(images) > 1 and (images[1:] != ["ordered"] or images[0] in ("ordered", "circle")):
        raise ModelError(
            f"{name!r} is transformed twice ({', then '.join(images)}): transform= is applied "
            "after the default transform, which cuts off part of the support and makes the "
            "posterior wrong too. Remove it, or pass it as default_transform=, and sample again."
        )
    first = images[0] if images else None
    if first in _SURFACES and first != default and not distribution.has_own_logp:
        raise _surface_error(name, first)
    # PyMC draws a Wishart from normals, and a mixture of Dirichlets has their transform.
    on_surface = default in _SURFACES - {"packed factor"} or distribution.has(ON_A_SURFACE)
    if on_surface and first not in _SURFACES:
        raise ModelError(
            f"The density of {name!r} lives on a surface (a simplex, a zero sum or symmetric "
            "matrices), but it is sampled without the transform that keeps it there. Use the "
            "distribution by itself with its default transform, or LKJCholeskyCov for a covariance."
        )


def _surface_error(name: str, surface: str | None) -> ModelError:
    return ModelError(
        f"The transform of {name!r} confines it to a surface ({surface}) on which its prior has no "
        "probability. Use ZeroSumNormal, Dirichlet or an LKJ prior with its default transform."
    )


def _same_image(step: Any, default: Any, distribution: Distribution) -> bool:
    if image(step) != image(default):
        return False
    if image(step) != "interval":
        return True
    if hasattr(distribution.rv.type, "dims"):
        return False
    value, inputs = distribution.rv.type(), distribution.node.inputs
    return bool(
        equal_computations([step.backward(value, *inputs)], [default.backward(value, *inputs)])
    )


def log_mass_between_bounds(distribution: Distribution, base: Any, integrated: set[Any]) -> Any:
    """log P(the variable is in the image of `base`), or None if that has no closed form."""
    rv = distribution.rv
    if image(base) == "packed factor":
        rv, base = rv.owner.inputs[-1], transforms.log
    if hasattr(rv.type, "dims") or image(base) not in _ELEMENTWISE or rv.owner.op.ndim_supp:
        return None
    if image(base) == "interval":
        lower, upper = base.get_a_and_b(rv.owner.inputs)[:2]
    else:
        lower, upper = _BOUNDS[str(image(base))]
    bounds = [pt.as_tensor(bound).astype("float64") for bound in (lower, upper)]
    if integrated & set(ancestors([*rv.owner.inputs, *bounds])):
        return None
    try:
        below, above = (
            pt.switch(pt.isinf(b), pt.minimum(b, 0), pm.logcdf(rv, b, warn_rvs=False))
            for b in (pt.broadcast_to(bound, rv.shape) for bound in bounds)
        )
    except NotImplementedError:
        return None
    return (above + pt.log1mexp(below - above)).sum()


def is_exchangeable(distribution: Distribution, base: Any, space: Space) -> bool:
    """Whether the density that the ordering cuts is the same in every order, at random parents."""
    rv, free = distribution.rv, space.inputs[distribution.name]
    if hasattr(rv.type, "dims") or getattr(rv.owner.op, "ndim_supp", 0) > 1:
        return False

    def log_density(unordered: Any) -> Any:
        if base is None:
            return pm.logp(rv, unordered, warn_rvs=False).sum()
        value = base.backward(unordered, *rv.owner.inputs)
        jacobian = base.log_jac_det(unordered, *rv.owner.inputs)
        return pm.logp(rv, value, warn_rvs=False).sum() + jacobian.sum()

    # A swap and a rotation generate every permutation.
    order = np.arange(free.type.shape[-1])
    orders = [order, np.roll(order, 1), np.r_[order[:2][::-1], order[2:]]]
    graphs = space.symbolic([log_density(free[..., each]) for each in orders])
    first, *others = space.function(graphs)(scattered(space, fixed_stream(), 16))
    return bool(np.isfinite(first).any() and np.allclose(first, others, rtol=1e-11, atol=1e-11))


def scattered(space: Space, rng: np.random.Generator, count: int, scale: Any = 1.0) -> Any:
    """Points about the start. Discrete variables keep their starting values."""
    points = space.start + scale * rng.standard_normal((count, space.layout.size))
    for name in space.discrete_names:
        points[:, space.layout.slices[name]] = space.start[:, space.layout.slices[name]]
    return points
