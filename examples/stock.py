"""How many units should each store get, when the warehouse can't supply all that they want?

The sales are simulated and the costs are made up.
"""

import numpy as np
import pymc as pm

import pmdecide as dec

STORES = ["airport", "centre", "harbour", "mall", "station", "university"]
WAREHOUSE = 300
LOST_SALE, LEFT_OVER = 9.0, 2.0  # Dollars a unit.


def cost(draws, stock):
    short = draws["demand"] - stock
    return LOST_SALE * short.clip(min=0) + LEFT_OVER * (-short).clip(min=0)


def main():
    rng = np.random.default_rng(0)
    weekly_sales = rng.poisson(rng.gamma(15, np.array([80, 65, 20, 55, 40, 30]) / 15, (12, 6)))

    with pm.Model(coords={"week": range(12), "store": STORES}) as model:
        mean = pm.LogNormal("mean", np.log(50), 1, dims="store")
        shape = pm.Gamma("shape", 2, 0.1)
        pm.NegativeBinomial("sales", mean, shape, observed=weekly_sales, dims=("week", "store"))
        idata = pm.sample(chains=4, random_seed=1)
        # Added after sampling, so that it is only predicted.
        pm.NegativeBinomial("demand", mean, shape, dims="store")

    plan = dec.decide(
        idata,
        cost,
        dec.Integer(0, 150, coords={"store": STORES}, max_total=WAREHOUSE),
        per="store",
        predict=dec.Predict("demand"),
        model=model,
        random_seed=1,
    )
    print(plan)

    even = plan.evaluate(WAREHOUSE // len(STORES))
    print(f"\nAn even split would cost ${float(even.regret.sum()):,.0f} more a week.")
    return plan, even


if __name__ == "__main__":
    main()
