"""State a vector problem as a linear or mixed-integer programme, where probing shows it is one."""

from dataclasses import replace

import numpy as np

from pmdecide.decisions.criteria import CVaR
from pmdecide.decisions.solvers.surrogates import Scenarios
from pmdecide.decisions.solvers.views import Views
from pmdecide.optimize.polynomial import Polynomial
from pmdecide.optimize.programmes import Optimum, Programme, least_cvar, with_products
from pmdecide.optimize.vector_search import Search
from pmdecide.target import Array


def _programme(views: Views, k: int, search: Search) -> tuple[Programme, Array, Array] | None:
    """The constraints, with no cost yet. Its variables are moves from an origin, in some units."""
    region, slacks = search.region, search.slacks
    loss = None if views.losses is None else views.losses[k]
    if isinstance(loss, Scenarios) and isinstance(loss.criterion, CVaR) and loss.units == 1:
        loss = loss.losses
    if not isinstance(loss, Polynomial) or not slacks.is_linear:
        return None
    if loss.bend is not None and not (region.integer and (region.upper - region.lower).max() <= 1):
        return None
    origin, scale = loss.origin, np.where(search.scale > 0, search.scale, 1.0)
    slopes, room = slacks.slopes(origin, scale) * scale, slacks(origin)
    base = Programme(
        np.zeros(region.size),
        -slopes,
        room,
        (region.lower - origin) / scale,
        (views.box.stated_upper - origin) / scale,
        np.full(region.size, region.integer),
        slacks.is_equality,
    )
    return base, origin, scale


def by_programme(views: Views, k: int, search: Search, relaxed: bool = False) -> Optimum | None:
    """None if the problem is no programme that HiGHS takes, or if that finds no optimum."""
    if (stated := _programme(views, k, search)) is None:
        return None
    assert views.losses is not None
    (base, origin, scale), loss = stated, views.losses[k]
    base = base.relaxed() if relaxed else base
    if isinstance(loss, Scenarios):
        count = len(loss.losses.level)
        shares = (np.ones(count) if loss.weights is None else loss.weights) / count
        slopes, start = loss.losses.slope.T * scale, (search.point - origin) / scale
        found = least_cvar(base, loss.losses.level, slopes, shares, loss.criterion.level, start)
    else:
        assert isinstance(loss, Polynomial)
        programme: Programme | None = replace(base, cost=loss.slope[:, 0] * scale)
        if loss.bend is not None and programme is not None:
            programme = with_products(programme, loss)
        found = None if programme is None else programme.solved()
        found = found and replace(found, bound=found.bound + loss.level[0])
    if found is None:
        return None
    prices = found.prices[: len(search.slacks.owner)]
    point = search.region.clip(origin + scale * found.point[: len(origin)])
    return Optimum(point, prices, found.bound, found.is_proved)
