"""Design analysis and sequential Bayes factors: `python -m benchmarks.design [part ...]`."""

import sys

import numpy as np
from scipy import stats

import pmdecide as dec
from benchmarks.common import header, row, timed
from tests.hypotheses.common import sampled
from tests.models.designs import (
    ROWS,
    one_way,
    one_way_log_bf10,
    t_test,
    t_test_chances,
    t_test_log_bf10,
)

QUIET = {"random_seed": 1, "progressbar": False}


def power():
    sizes = [20, 40, 60, 80, 100]
    options = {"experiment": ROWS, "sizes": sizes, "at": {"delta": 0.5}, "model": t_test()}
    found, seconds = timed(dec.design_analysis, {"delta": 0}, **options | QUIET)
    header(f"The t-test, in {seconds:.1f} s", "Size", "Exact power", "Reported", "Data sets")
    for n, own in found.summary().iterrows():
        exact = t_test_chances(n, 0.5, 10)[0]
        row(n, f"{exact:.3f}", f"{own.power:.3f} ± {own.mcse:.3f}", f"{own.data_sets:,}")


def honesty():
    """Each true value has data sets of its own, so its miss is independent of the others'."""
    deltas, sizes = np.linspace(0.3, 0.7, 30), [20, 40]
    options = {"experiment": ROWS, "sizes": sizes, "at": {"delta": deltas}, "model": t_test()}
    found = dec.design_analysis({"delta": 0}, **options | QUIET)
    exact = [[t_test_chances(n, delta, 10)[0] for delta in deltas] for n in sizes]
    z = ((found.power - exact) / found.mcse).to_numpy()
    header("Errors", "Powers", "Mean z", "Root mean square z", "Within 2")
    row(z.size, f"{z.mean():.2f}", f"{np.sqrt(np.mean(z**2)):.2f}", (abs(z) <= 2).sum())


def mixed():
    header("Random intercepts", "Groups", "Reference", "Reported", "Data sets", "Seconds")
    for groups, target in [(10, 0.02), (30, 0.03)]:
        model, experiment = one_way()
        options = {"experiment": experiment, "sizes": [groups], "model": model} | QUIET
        at = {"mu": 0.5, "tau": 0.7}
        found, seconds = timed(dec.design_analysis, {"mu": 0}, at=at, target_mcse=target, **options)
        rng, own = np.random.default_rng(0), found.summary().iloc[0]
        y = rng.normal(np.repeat(rng.normal(0.5, 0.7, (10_000, groups)), 4, axis=1))
        exact = np.mean(np.hstack([one_way_log_bf10(x, "mu") for x in np.split(y, 2)]) > np.log(10))
        reported = f"{own.power:.3f} ± {own.mcse:.3f}"
        row(groups, f"{exact:.3f}", reported, own.data_sets, f"{seconds:.0f}")


def _fit(y, seed):
    model = t_test(y)
    return dec.bayes_factor(sampled(model, seed=seed), {"delta": 0}, model=model, random_seed=seed)


def sequential():
    columns = "One fit, s", "Twenty looks, s", "Refits", "Largest error", "Root mean square z"
    header("Sequential", "Observations", "Data sets", *columns)
    _fit(np.arange(5.0), 0)
    for length, count in [(100, 16), (10_000, 2)]:
        runs, z = [], []
        for seed in range(count):
            y = np.random.default_rng(seed).normal(3 / np.sqrt(length), 1, length)
            effect, once = timed(_fit, y, seed)
            found, seconds = timed(effect.sequential, "obs", random_seed=seed)
            curve = found.curve
            exact = [
                t_test_log_bf10(y[:n].mean() / stats.sem(y[:n]), n) for n in curve["size"].data
            ]
            runs.append([once, seconds, found.refits, curve["mcse"].max()])
            z.append((curve["log_bf10"] - exact) / curve["mcse"])
        means = (f"{x:.1f}" for x in np.mean(runs, axis=0)[:3])
        worst, spread = np.max(runs, axis=0)[3], np.sqrt(np.mean(np.square(z)))
        row(f"{length:,}", count, *means, f"{worst:.3f}", f"{spread:.2f}")


def hierarchy():
    """Twenty groups of four rows, which come in group by group."""
    rng = np.random.default_rng(0)
    y = rng.normal(np.repeat(rng.normal(0.5, 0.7, 20), 4))
    model, _ = one_way(y)
    effect, once = timed(lambda: dec.bayes_factor(sampled(model), {"mu": 0}, model=model, **QUIET))
    found, seconds = timed(effect.sequential, "obs", **QUIET)
    curve = found.curve
    z = (curve["log_bf10"] - [one_way_log_bf10(y[:n], "mu") for n in curve["size"].data]) / curve[
        "mcse"
    ]
    header("A hierarchy", "One fit, s", "Twenty looks, s", "Refits", "Root mean square z")
    row(f"{once:.1f}", f"{seconds:.1f}", found.refits, f"{np.sqrt(np.mean(z.data**2)):.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (power, honesty, mixed, sequential, hierarchy)}
    for name in sys.argv[1:] or parts:
        parts[name]()
