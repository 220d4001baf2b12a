"""How should a weekly advertising budget be split, so that even a bad quarter is a good one?

The sales are simulated. A model of pymc-marketing can stand where this one does, as `model=`.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor.signal import convolve1d

import pmdecide as dec

CHANNELS = ["tv", "search", "social"]
WEEKS, LAGS = 80, 4
TODAY = xr.DataArray([50.0, 20.0, 20.0], {"channel": CHANNELS})  # Thousands of dollars a week.
# Thirteen weeks of spending, and the weeks into which that carries over.
IS_SPENDING = xr.DataArray(np.arange(13 + LAGS) < 13, {"week": WEEKS + np.arange(13 + LAGS)})


def response(spend, decay, ceiling, half):
    """Each week's sales from each channel: geometric adstock, then diminishing returns."""
    padded = pt.concatenate([pt.zeros((LAGS - 1, len(CHANNELS))), spend])
    stock = convolve1d(padded.T, decay[:, None] ** np.arange(LAGS), mode="valid").T
    return ceiling * stock / (stock + half)


def main():
    rng = np.random.default_rng(1)
    spend = TODAY.values * rng.gamma(2, 0.5, (WEEKS, len(CHANNELS)))
    truth = [np.array(x) for x in ([0.5, 0.1, 0.3], [150, 200, 90], [80, 40, 30])]
    sales = 500 + response(spend, *truth).eval().sum(axis=1) + rng.normal(0, 15, WEEKS)

    with pm.Model(coords={"week": range(WEEKS), "channel": CHANNELS}) as model:
        spend = pm.Data("spend", spend, dims=("week", "channel"))
        decay = pm.Beta("decay", 2, 4, dims="channel")
        ceiling = pm.LogNormal("ceiling", np.log(150), 0.5, dims="channel")
        half = pm.LogNormal("half", np.log(50), 0.5, dims="channel")
        media = response(spend, decay, ceiling, half).sum(axis=1)
        media = pm.Deterministic("media", media, dims="week")
        mean = pm.Normal("base", 500, 100) + media
        pm.Normal("sales", mean, pm.HalfNormal("noise", 30), observed=sales, dims="week")
        idata = pm.sample(500, tune=500, chains=2, random_seed=1)

    plan = dec.decide(
        idata,
        utility=lambda draws, split: draws["media"].sum("week"),
        actions=dec.Continuous(0, None, coords={"channel": CHANNELS}, total=90),
        predict=dec.Predict("media", data=lambda split: {"spend": IS_SPENDING * split}),
        criterion=dec.cvar(0.9),
        baseline=TODAY,
        metrics={"sales per dollar": lambda draws, split: draws["media"].sum("week") / (13 * 90)},
        model=model,
        random_seed=1,
    )
    print(plan)
    return (plan,)


if __name__ == "__main__":
    main()
