"""Run an A/B test day by day, and stop as soon as another day is not worth its cost.

The counts and the costs are made up, and the test's days are simulated.
"""

import numpy as np
import pymc as pm

import pmdecide as dec

PAGES = ["current", "one-click"]
VISITORS, ORDERS = [2000, 2000], [60, 63]  # From a pilot.
DAILY_VISITORS = 1000  # To each page.
MARGIN = 20  # Dollars for each order.
YEARLY_VISITORS = 700_000
ROLLOUT = {"current": 0, "one-click": 25_000}
TRUE_RATES = [0.030, 0.036]  # Which the plan does not know.


def profit(draws, page):
    return YEARLY_VISITORS * MARGIN * draws["rate"].sel(page=page) - ROLLOUT[page]


def one_day(draws, size, rng):
    """The orders that each page would get from `size` visitors."""
    return rng.binomial(size, draws["rate"])


def daily_cost(draws, size):
    """Upkeep, and the orders that are lost on whichever page is worse."""
    rate = draws["rate"]
    return 200 + MARGIN * size * (rate.max("page") - rate.min("page"))


def main():
    with pm.Model(coords={"page": PAGES}):
        rate = pm.Beta("rate", 3, 97, dims="page")
        pm.Binomial("orders", VISITORS, rate, observed=ORDERS, dims="page")
        idata = pm.sample(2500, chains=4, random_seed=1)

    ship = dec.decide(idata, utility=profit, actions=PAGES, baseline="current")
    plan = dec.optimal_stopping(
        ship, experiment=one_day, sizes=[DAILY_VISITORS] * 28, cost=daily_cost, random_seed=1
    )
    print(plan, end="\n\n")

    rng, days = np.random.default_rng(1), []
    while (action := plan.policy(days)) is dec.CONTINUE:
        orders = rng.binomial(DAILY_VISITORS, TRUE_RATES).tolist()
        days.append(dict(zip(PAGES, orders, strict=True)))
        print(f"Day {len(days)}: {days[-1]}, and one-click leads by ${plan.policy.lead(days):,.0f}")
    print(f"Stop after {len(days)} days, and ship {action}.")
    return plan, days, action


if __name__ == "__main__":
    main()
