"""Which way of preventing a relapse is worth its cost, and what is worth learning first?

The treatments and all their numbers are made up. A table of samples from a spreadsheet or from R
would be read with `pandas.read_csv`, and passed in the same way.
"""

import numpy as np
import pandas as pd

import pmdecide as dec

PRICES = {"usual care": 0, "leaflet": 900, "therapy": 2400, "drug": 5200, "both": 9000}
RISK_RATIOS = {"usual care": 1, "leaflet": 0.95, "therapy": 0.65, "drug": 0.7, "both": 0.42}


def samples(count=5000):
    """A probabilistic sensitivity analysis: a row for each sample of the inputs."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "risk": rng.beta(40, 60, count),
            "cost of a relapse": rng.gamma(16, 400, count),
            "years lost": rng.gamma(25, 0.08, count),
        }
    )
    for name, ratio in RISK_RATIOS.items():
        table[f"ratio, {name}"] = ratio * rng.lognormal(0, 0.15 * (ratio != 1), count)
    return table


def relapses(draws, treatment):
    return draws["risk"] * draws[f"ratio, {treatment}"]


def main():
    analysis = dec.cost_effectiveness(
        samples(),
        cost=lambda draws, name: PRICES[name] + relapses(draws, name) * draws["cost of a relapse"],
        effect=lambda draws, name: 10 - relapses(draws, name) * draws["years lost"],
        actions=list(PRICES),
        willingness_to_pay=np.linspace(0, 60_000, 61),
    )
    print(analysis, end="\n\n")

    inputs = ["risk", "years lost", "ratio, therapy", "ratio, both"]
    research = dec.value_of_information(analysis.at(30_000), {name: name for name in inputs})
    print(research)
    return analysis, research


if __name__ == "__main__":
    main()
