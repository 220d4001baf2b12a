"""empirical_prior beside R's ashr, at a million effects, and its false discovery rates.

python -m benchmarks.empirical_prior [ashr] [million] [likelihoods] [discoveries]
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pmdecide as dec
from benchmarks.common import header, in_a_new_process, row, timed

FAMILIES = ("point_normal", "point_laplace", "scale_mixture", "unimodal", "nonparametric")
SHAPES = {
    "sparse": lambda rng, n: (rng.random(n) < 0.2) * rng.normal(0, 3, n),
    "heavy": lambda rng, n: (rng.random(n) < 0.5) * rng.standard_t(3, n),
    "skewed": lambda rng, n: (rng.random(n) < 0.3) * rng.exponential(3, n),
    "null": lambda rng, n: np.zeros(n),
}


def simulate(shape, size, df=0, seed=0):
    rng = np.random.default_rng(seed)
    effect, errors = SHAPES[shape](rng, size), rng.uniform(0.5, 2, size)
    noise = rng.standard_t(df, size) if df else rng.normal(size=size)
    return effect, effect + errors * noise, errors


def estimates_model(x, errors, df=0):
    with pm.Model() as model:
        effect = pm.Normal("effect", shape=len(x))
        if df:
            pm.StudentT("x", nu=df, mu=effect, sigma=errors, observed=x)
        else:
            pm.Normal("x", effect, errors, observed=x)
    return model


def fit(model, family, **options):
    return dec.empirical_prior("effect", family=family, model=model, progressbar=False, **options)


def ashr(x, errors, mixture, df):
    with tempfile.TemporaryDirectory() as folder:
        data, posterior = Path(folder, "data.csv"), Path(folder, "posterior.csv")
        pd.DataFrame({"x": x, "s": errors}).to_csv(data, index=False)
        command = ["Rscript", Path(__file__).with_suffix(".R"), data, mixture, str(df), posterior]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return *map(float, printed.split()[-2:]), pd.read_csv(posterior)


def beside_ashr():
    columns = "Log likelihood above ashr's", "RMS gap in means", "Seconds", "ashr's", "Ratio"
    header("Beside ashr", "Effects", "Count", "Noise", "Family", *columns)
    fit(estimates_model(*simulate("sparse", 200)[1:]), "scale_mixture")
    for shape, size, df, family in [
        ("sparse", 100_000, 0, "scale_mixture"),
        ("heavy", 100_000, 0, "scale_mixture"),
        ("skewed", 100_000, 0, "unimodal"),
        ("sparse", 100_000, 4, "unimodal"),
        ("heavy", 1000, 0, "scale_mixture"),
        ("null", 1000, 0, "unimodal"),
    ]:
        _, x, errors = simulate(shape, size, df)
        ours, seconds = timed(fit, estimates_model(x, errors, df), family)
        mixture = "normal" if family == "scale_mixture" else "halfuniform"
        value, their_seconds, theirs = ashr(x, errors, mixture, df)
        gap = np.sqrt(np.mean((ours.posterior["mean"].values - theirs["mean"].values) ** 2))
        row(
            *(shape, f"{size:,}", f"t({df})" if df else "normal", family),
            *(f"{ours.log_marginal_likelihood - value:.3f}", f"{gap:.3f}"),
            *(f"{seconds:.2f}", f"{their_seconds:.2f}", f"{their_seconds / seconds:.1f}"),
        )


def cost_of(build, size, family):
    _, seconds = timed(fit, build(size), family)
    return f"{seconds:.1f}", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}"


def normal(size):
    return estimates_model(*simulate("sparse", size)[1:])


def student(size):
    return estimates_model(*simulate("sparse", size, 4)[1:], 4)


def counts(size, exposure=10):
    observed = np.random.default_rng(1).poisson(exposure * np.exp(simulate("sparse", size)[0] / 4))
    with pm.Model() as model:
        pm.Poisson("y", exposure * pm.math.exp(pm.Normal("effect", shape=size)), observed=observed)
    return model


def exposures(size):
    return counts(size, np.random.default_rng(2).uniform(5, 20, size))


def million():
    header("A million normal estimates", "Family", "Seconds", "Peak GB")
    for family in FAMILIES:
        row(family, *in_a_new_process(cost_of, normal, 1_000_000, family))


def likelihoods():
    header("Other likelihoods", "Likelihood", "Count", "Family", "Seconds", "Peak GB")
    for build, size in [(student, 100_000), (exposures, 100_000), (counts, 1_000_000)]:
        cost = in_a_new_process(cost_of, build, size, "scale_mixture")
        row(build.__name__, f"{size:,}", "scale_mixture", *cost)


def discoveries(repeats=30, size=2000):
    header("The false share of discoveries at 10%", "Effects", "Family", "Default", "null_weight=1")
    for shape in ("sparse", "null"):
        cases = [simulate(shape, size, seed=seed) for seed in range(repeats)]
        models = [estimates_model(x, errors) for _, x, errors in cases]
        for family in ("point_normal", "scale_mixture", "unimodal", "nonparametric"):
            cells = []
            for null_weight in (None, 1):
                found = [fit(m, family, null_weight=null_weight).discoveries(0.1) for m in models]
                shares = [
                    (effect[chosen] == 0).sum() / max(int(chosen.sum()), 1)
                    for (effect, _, _), chosen in zip(cases, found, strict=True)
                ]
                cells.append(f"{np.mean(shares):.3f} ± {np.std(shares) / np.sqrt(repeats):.3f}")
            row(shape, family, *cells)


if __name__ == "__main__":
    parts = {"ashr": beside_ashr, **{f.__name__: f for f in (million, likelihoods, discoveries)}}
    for name in sys.argv[1:] or parts:
        parts[name]()
