"""Which checkout page should we ship, and would a longer test be worth its cost?

The counts and the costs are made up.
"""

import pymc as pm
import xarray as xr

import pmdecide as dec

PAGES = ["current", "shorter", "one-click"]
VISITORS = [4000, 4000, 4000]
ORDERS = [120, 138, 133]
YEARLY_MARGIN = 10_000_000  # Dollars, if every visitor ordered.
ROLLOUT = xr.DataArray([0, 20_000, 35_000], {"page": PAGES})


def profit(draws, page):
    return YEARLY_MARGIN * draws["rate"].sel(page=page) - ROLLOUT.sel(page=page)


def further_test(draws, size, rng):
    """The orders that each page would get from `size` more visitors."""
    return rng.binomial(size, draws["rate"])


def main():
    with pm.Model(coords={"page": PAGES}):
        rate = pm.Beta("rate", 3, 97, dims="page")
        pm.Binomial("orders", VISITORS, rate, observed=ORDERS, dims="page")
        idata = pm.sample(2500, chains=4, random_seed=1)

    ship = dec.decide(idata, utility=profit, actions=PAGES, baseline="current")
    print(ship, end="\n\n")

    more_data = dec.value_of_information(
        ship,
        experiment=further_test,
        sizes=[1000, 3000, 10_000, 30_000, 100_000],
        cost=lambda size: 1000 + 0.05 * len(PAGES) * size,
        random_seed=1,
    )
    print(more_data)
    return ship, more_data


if __name__ == "__main__":
    main()
