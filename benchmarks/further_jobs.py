"""The public calls that `tests.jobs` leaves out, for the sweep."""

import numpy as np
import pandas as pd

import pmdecide as dec
from tests.jobs import JOBS, QUIET, bayes_factor, decide_list, risk


def every_loss(case):
    def is_null(draws):
        return draws["level"] < 0

    losses = dec.losses
    for loss in (
        *(
            make("level")
            for make in (losses.squared, losses.zero_one, losses.interval, losses.rank)
        ),
        *(make("level", 0.75) for make in (losses.linex, losses.pinball)),
        losses.power("level", 1.5),
        losses.hypothesis(is_null),
        losses.false_discovery(is_null),
    ):
        result = dec.decide(case.posterior, loss, **QUIET)
    return result


def portfolio(case):
    def gain(draws, shares):
        return (np.sqrt(shares) * draws["beta"]).sum("predictor")

    shares = dec.Continuous(0, 1, coords={"predictor": case.coords["predictor"]}, total=1)
    return dec.decide(
        case.posterior, utility=gain, actions=shares, criterion=dec.cvar(0.9), **QUIET
    )


def follow_ups(case):
    def profit(draws, spend, cost=1.0):
        return spend * np.exp(draws["beta"].isel(predictor=0, drop=True)) - cost * spend**2 / 2

    actions = np.linspace(0, 4, case.actions).tolist()
    decision = dec.decide(case.posterior, utility=profit, actions=actions, **QUIET)
    decision.evaluate(actions[1])
    decision.repeat(case.posterior.isel(draw=slice(500)))
    return decision.sweep(cost=np.linspace(0.5, 2, 10), progressbar=False)


def study(case):
    def estimate(draws, size, rng):
        return rng.normal(draws["beta"].isel(predictor=0), size**-0.5)

    sizes = [100, 1000, 10_000, 100_000]
    return dec.value_of_information(decide_list(case), experiment=estimate, sizes=sizes, **QUIET)


def profiles(case):
    fit = JOBS["empirical_bayes"](case)
    fit.profile("tau")
    fit.shrinkage("level")
    return fit


def dominance(case):
    table = risk(case)
    table.minimax()
    return table.dominance()


def neyman_pearson(case):
    test = dec.rules.neyman_pearson({"p": 0.5}, {"p": 0.6}, model=case.coin, **QUIET)
    at = {"p": np.linspace(0, 1, 101)}
    return dec.risk(test, lambda truth, action: action == "reject", at=at, model=case.coin, **QUIET)


def rao_blackwell(case):
    def count(data):
        return data["x"]

    rule = dec.rules.rao_blackwell(lambda data: count(data) > 0, count, model=case.coin, **QUIET)
    at = {"p": np.linspace(0, 1, 101)}
    return dec.risk(rule, dec.losses.squared("p"), at=at, model=case.coin, **QUIET)


def service_level(case):
    def demand(draws):
        return 20 * np.exp(draws["level"] / 2)

    served = dec.chance(lambda draws, stock: demand(draws) <= stock, at_least=0.9)
    return dec.decide(
        case.posterior,
        lambda draws, stock: np.maximum(stock - demand(draws), 0),
        dec.Integer(0, 200),
        per="shop",
        subject_to={"served": served},
        **QUIET,
    )


def contrast(case):
    def difference(draws):
        return draws["beta"].sel(predictor="x1") - draws["beta"].sel(predictor="x2")

    return dec.bayes_factor(case.posterior, dec.Equal(difference), model=case.model, **QUIET)


def widths(case):
    scale = {"beta": np.geomspace(0.3, 10, 8)}
    return dec.prior_sensitivity(bayes_factor(case), scale=scale, bound=False, **QUIET)


def default_ancova(case):
    shop, x, y = case.data
    table = pd.DataFrame({"y": y, "x": x[:, 0], "a": x[:, 1] > 0, "b": x[:, 2] > 0, "shop": shop})
    model = dec.default_model("y ~ x + a * b + (1|shop)", table)
    return dec.spike_and_slab(None, model=model, **QUIET)


FURTHER_JOBS = {
    "decide, per shop with a service level": service_level,
    "bayes_factor, a contrast": contrast,
    "prior_sensitivity, by scale": widths,
    "spike_and_slab of a default model": default_ancova,
    "decide, nine more ready-made losses": every_loss,
    "decide, a vector under CVaR": portfolio,
    "decide, then evaluate, repeat and sweep": follow_ups,
    "value_of_information, a study": study,
    "bayes_factor, then decide": lambda case: JOBS["bayes_factor, an atom"](case).decide(3, 1),
    "bayes_factor_bound, from z": lambda case: dec.bayes_factor_bound(z=2.5),
    "empirical_bayes, then profile and shrinkage": profiles,
    "risk, then minimax and dominance": dominance,
    "risk of neyman_pearson": neyman_pearson,
    "risk of rao_blackwell": rao_blackwell,
}
