"""Which customers should get a voucher, and how large a one, within a budget?

The trial and the margins are made up.
"""

import numpy as np
import pymc as pm
import xarray as xr
from scipy.special import expit

import pmdecide as dec

VOUCHERS = {"none": 0, "5 off": 5, "10 off": 10}
BUDGET = 1000
CUSTOMERS = 2000


def main():
    rng = np.random.default_rng(1)
    lapsed, voucher = rng.random(6000), rng.choice(list(VOUCHERS.values()), 6000)
    bought = rng.random(6000) < expit(-0.5 - 2 * lapsed + (0.01 + 0.16 * lapsed) * voucher)
    with pm.Model(coords={"term": ["level", "slope"]}):
        base, lift = pm.Normal("base", 0, 2, dims="term"), pm.Normal("lift", 0, 0.2, dims="term")
        odds = base[0] + base[1] * lapsed + (lift[0] + lift[1] * lapsed) * voucher
        pm.Bernoulli("bought", logit_p=odds, observed=bought)
        idata = pm.sample(500, tune=500, chains=2, random_seed=1)

    customers = xr.Dataset(
        {
            "lapsed": ("customer", rng.random(CUSTOMERS)),
            "margin": ("customer", rng.gamma(8, 5, CUSTOMERS)),
        },
        {"customer": range(CUSTOMERS)},
    )
    draws = xr.merge([idata.posterior[name] for name in ("base", "lift")] + [customers])

    def orders(draws, offer):
        level, slope = (
            draws["base"].sel(term=term) + draws["lift"].sel(term=term) * VOUCHERS[offer]
            for term in ("level", "slope")
        )
        return expit(level + slope * draws["lapsed"])

    def cost(draws, offer):
        return orders(draws, offer) * VOUCHERS[offer]

    def profit(draws, offer):
        return orders(draws, offer) * (draws["margin"] - VOUCHERS[offer])

    offers = dec.decide(
        draws,
        utility=profit,
        actions=list(VOUCHERS),
        per="customer",
        baseline="none",
        subject_to={"budget": dec.expected(cost, at_most=BUDGET)},
        metrics={"orders": orders, "spent": cost},
    )
    print(offers)
    return (offers,)


if __name__ == "__main__":
    main()
