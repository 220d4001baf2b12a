"""The partial value of information for 20,000 customers, beside its closed form."""

import numpy as np

import pmdecide as dec
from benchmarks.common import header, row, timed
from tests.decisions.test_information import normal_gain
from tests.decisions.test_information_units import customers


def gain(d, offers):
    each = d["base"] + d["slope"] * d["lift"] + d["own"] + d["noise"] / 2
    return offers * each - 0.3 * offers * (offers - 1)


if __name__ == "__main__":
    draws = customers(20_000)
    decision = dec.decide(draws, utility=gain, actions=[0, 1, 2], per="customer")
    header("20,000 customers, 3 actions and 1,000 draws", "Learning", "Value", "Exact", "Seconds")
    for name, sd in [("lift", np.abs(draws["slope"].values)), ("own", 1)]:
        found, seconds = timed(dec.value_of_information, decision, name)
        exact = sum(normal_gain(draws["base"].values - step, sd).sum() for step in (0, 0.6))
        row(name, f"{found.value:,.0f} ± {found.mcse:.0f}", f"{exact:,.0f}", f"{seconds:.1f}")
