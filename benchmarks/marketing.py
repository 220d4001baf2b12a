"""A marketing mix's budget under CVaR, beside pymc-marketing's own optimiser.

    PYTENSOR_FLAGS=base_compiledir=$(mktemp -d) python -m benchmarks.marketing

It needs pymc-marketing. The draws are made up, which changes neither side's work.
"""

import time

import numpy as np
import pandas as pd
import xarray as xr
from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation
from pymc_marketing.mmm.utility import conditional_value_at_risk

import pmdecide as dec

CHANNELS = ["tv", "search", "social", "radio"]
SALES = "total_media_contribution_original_scale"
DATES = pd.date_range("2024-01-01", periods=104 + 13, freq="W-MON")
CENTRES = {
    "adstock_alpha": [0.5, 0.2, 0.3, 0.4],
    "saturation_lam": [3, 4, 2.5, 3],
    "saturation_beta": [0.3, 0.2, 0.18, 0.1],
}
BUDGET = 700.0


def fitted():
    rng = np.random.default_rng(0)
    spend = pd.DataFrame(rng.gamma(3, [100, 60, 40, 30], (104, 4)), columns=CHANNELS)
    sales = pd.Series(rng.normal(5000 + spend @ [2, 3, 2, 1], 200), name="y")
    mix = MMM(
        date_column="date",
        channel_columns=CHANNELS,
        target_column="y",
        adstock=GeometricAdstock(l_max=8),
        saturation=LogisticSaturation(),
    )
    mix.build_model(spend.assign(date=DATES[:104]), sales)
    draws = xr.Dataset(coords={"chain": range(4), "draw": range(1000), "channel": CHANNELS})
    for variable in mix.model.free_RVs:
        centre = np.array(CENTRES.get(variable.name, 0.1))
        values = centre * rng.lognormal(0, 0.15, (4, 1000, *centre.shape))
        draws[variable.name] = ("chain", "draw", "channel")[: values.ndim], values
    mix.idata = xr.DataTree.from_dict({"posterior": draws})
    return mix


def ours(mix):
    """On the dates that their optimiser counts, so that both have the same objective."""
    model = mix.create_optimization_model(DATES[104], DATES[-1])
    coords = {"date": list(model.coords["date"]), "channel": CHANNELS}
    before = xr.DataArray(model["channel_data"].get_value(), coords)
    is_planned = before["date"].isin(DATES[104:])
    return dec.decide(
        mix.idata,
        utility=lambda draws, spend: draws[SALES],
        actions=dec.Continuous(0, None, coords={"channel": CHANNELS}, total=BUDGET),
        predict=dec.Predict(SALES, data=lambda a: {"channel_data": before + is_planned * a}),
        criterion=dec.cvar(0.95),
        model=model,
        progressbar=False,
    ).action


def theirs(mix):
    utility = conditional_value_at_risk(0.95)
    optimiser = mix.budget_optimizer(DATES[104], DATES[-1], utility_function=utility)
    return optimiser.allocate_budget(BUDGET).budgets


if __name__ == "__main__":
    mix = fitted()
    for solve in (ours, theirs):
        start = time.process_time()
        spend = solve(mix).values.round(2)
        print(f"{solve.__name__}: {time.process_time() - start:.1f} CPU s, {spend}", flush=True)
