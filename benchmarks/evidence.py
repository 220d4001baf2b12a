"""Accuracy and cost of `marginal_likelihood`: `python -m benchmarks.evidence`."""

import argparse
import logging
import multiprocessing
import os
import pickle
import resource
import tempfile
import time
import warnings
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import nutpie
import pymc as pm

import pmdecide as dec
from benchmarks import evidence_peers as peers
from benchmarks.common import header, in_a_new_process, row
from pmdecide.model.density import Density
from pmdecide.model.space import Space
from tests.models.exact_hierarchies import (
    beta_binomial,
    correlated_slopes,
    crossed,
    dirichlet_multinomial,
    eight_schools,
    faint_hierarchy,
    gamma_poisson,
    heavy_tails,
    latent_counts,
    logistic,
    nested,
    normal_hierarchy,
    sleep_study,
    unequal_variances,
)
from tests.models.exact_regressions import (
    horseshoe,
    lasso,
    long_regression,
    long_table,
    regression,
    ridge,
)
from tests.models.exact_series import (
    basis_process,
    gaussian_process,
    stochastic_volatility,
    summed_walk,
    time_series,
)

TUNED = {
    "regression 11": partial(regression, 10),
    "regression 201": partial(regression, 200),
    "eight schools": partial(eight_schools, centred=False),
    "eight schools, centred": partial(eight_schools, centred=True),
    "normal hierarchy 202": partial(normal_hierarchy, 200),
    "normal hierarchy 1002": partial(normal_hierarchy, 1000),
    "normal hierarchy 202, centred": partial(normal_hierarchy, 200, centred=True),
    "gamma-Poisson 102": partial(gamma_poisson, 100),
    "gamma-Poisson 1002": partial(gamma_poisson, 1000),
    "logistic 302": partial(logistic, 300),
    "logistic 302, centred": partial(logistic, 300, centred=True),
    "correlated slopes 206": partial(correlated_slopes, 100),
    "sleep study 42": sleep_study,
    "crossed effects 104": partial(crossed, 60, 40, 800),
    "time series 203": partial(time_series, 200),
    "Gaussian process 63": partial(gaussian_process, 60),
    "basis Gaussian process 33": partial(basis_process, 30),
    "horseshoe 101": partial(horseshoe, 50),
    "heavy tails 102": partial(heavy_tails, 100),
}
LARGE = {
    "normal hierarchy 10002": partial(normal_hierarchy, 10_000),
    "logistic 10002": partial(logistic, 10_000),
}
LONG = {
    "logistic 3, on 100,000 rows": partial(long_table, 100_000),
    "regression 5, on 1,000,000 rows": partial(long_regression, 1_000_000),
}
# These were added after the proposals were tuned.
FRESH = {
    "stochastic volatility 201": partial(stochastic_volatility, 200),
    "beta-binomial 10": partial(beta_binomial, 8),
    "beta-binomial 72": partial(beta_binomial, 70),
    "Dirichlet-multinomial 121": partial(dirichlet_multinomial, 40),
    "Poisson-lognormal 502, centred": partial(latent_counts, 500),
    "lasso 152": partial(lasso, 150),
    "nested effects 79, centred": partial(nested, 15, 4, 6),
    "ridge 52, centred": partial(ridge, 50),
    "summed random walk 102": partial(summed_walk, 100),
    "unequal variances 81": partial(unequal_variances, 80),
    "faint hierarchy 32, centred": partial(faint_hierarchy, 30),
}
MODELS = TUNED | LARGE | FRESH | LONG
SLOW = {*LARGE, *LONG, "Gaussian process 63"}
SMC_SECONDS = 90


class Case:
    """One model. What does not depend on pmdecide is kept in `folder`, so a run can be resumed."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.model, self._exact = MODELS[name]()
        self.space = Space(self.model)
        self.size = self.space.layout.size

    def kept(self, what, compute):
        path = self.folder / f"{self.name} {what}.pickle"
        if not path.exists():
            path.write_bytes(pickle.dumps(compute()))
        return pickle.loads(path.read_bytes())

    @cached_property
    def exact(self):
        return self.kept("exact", self._exact)

    @cached_property
    def compiled(self):
        return nutpie.compile_pymc_model(
            self.model, var_names=[rv.name for rv in self.model.free_RVs]
        )

    @cached_property
    def density(self):
        return Density(self.space)

    def idata(self, seed):
        options = {"chains": 4, "seed": seed + 1, "progress_bar": False, "save_warmup": False}
        return self.kept(f"draws {seed}", lambda: nutpie.sample(self.compiled, **options))

    def points(self, seed):
        draws = self.idata(seed)["posterior"]
        flat = {rv.name: np.concatenate(draws[rv.name].values) for rv in self.model.free_RVs}
        return np.ascontiguousarray(self.space.unconstrain(flat)).reshape(4, -1, self.size)

    def ours(self, seed):
        try:
            found = dec.marginal_likelihood(
                self.idata(seed), model=self.model, random_seed=seed, progressbar=False
            )
        except dec.PmdecideError as error:
            print(f"<!-- {self.name}, fit {seed}: {error} -->")
            return np.nan, np.nan
        return found.log_marginal_likelihood - self.exact, found.mcse

    def r(self, seed):
        found = self.kept(
            f"R {seed}", lambda: peers.r_bridgesampling(self.density, self.points(seed))
        )
        return np.array(found) - self.exact

    def dense(self, seed):
        def compute():
            return peers.dense_from_gradients(
                self.density, self.points(seed), np.random.default_rng(seed)
            )

        return self.kept(f"dense {seed}", compute) - self.exact

    def smc(self):
        def compute():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                try:
                    return pool.apply_async(smc_of, [self.name]).get(SMC_SECONDS)
                except multiprocessing.TimeoutError:
                    return np.nan

        return self.kept("SMC", compute) - self.exact


def smc_of(name):
    quiet()
    return peers.sequential_monte_carlo(MODELS[name]()[0])


@cache
def quiet():
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


def rmse(errors):
    if not len(errors):
        return "not run"
    return "failed" if np.isnan(errors).any() else f"{np.sqrt(np.mean(np.square(errors))):.2g}"


def accuracy(names, fits, folder):
    header("Accuracy", "Model", "Fits", "pmdecide", "R normal", "R Warp-III", "Dense")
    scores = []
    for name in names:
        case = Case(name, folder)
        seeds = range(1 if name in LONG else min(fits, 3) if name in SLOW else fits)
        errors, reported = np.array([case.ours(seed) for seed in seeds]).T
        scores += list(errors / reported)
        # R takes minutes on 1000 parameters, and neither peer can fit 10,000 to 2000 draws.
        by_r = seeds[
            : 0 if case.size > 2000 else 1 if case.size > 400 else 4 if case.size > 110 else None
        ]
        by_dense = seeds[: 0 if case.size > 2000 else 4 if case.size > 400 else None]
        if name in LONG:
            by_r = by_dense = ()
        r = np.array([case.r(seed) for seed in by_r]).reshape(-1, 2)
        row(name, len(seeds), *map(rmse, (errors, *r.T, [case.dense(seed) for seed in by_dense])))
    scores = np.abs(scores)
    print(
        f"\n{len(scores)} fits, {np.isnan(scores).sum()} refused; ±2 reported errors cover the "
        f"truth in {np.mean(scores <= 2):.1%}; the worst is {np.nanmax(scores):.1f} errors off; "
        f"the RMS of error over reported error is {np.sqrt(np.nanmean(scores**2)):.2f}.\n"
    )


def smc(names, fits, folder):
    header("Sequential Monte Carlo", "Model", "Error of pm.sample_smc")
    for case in (Case(name, folder) for name in names):
        if case.size <= 110 and case.name not in LONG:
            error = case.smc()
            row(case.name, f"over {SMC_SECONDS} s" if np.isnan(error) else f"{error:+.3f}")


def timed_sampling(name, path):
    quiet()
    model, start = MODELS[name]()[0], time.perf_counter()
    idata = pm.sample(
        model=model, chains=4, random_seed=1, progressbar=False, nuts_sampler="nutpie"
    )
    seconds = time.perf_counter() - start
    path.write_bytes(pickle.dumps(idata))
    return seconds


def timed_evidence(name, path):
    quiet()
    model, idata, seconds = MODELS[name]()[0], pickle.loads(path.read_bytes()), []
    for _ in range(1 if name in SLOW else 2):
        start = time.perf_counter()
        dec.marginal_likelihood(idata, model=model, random_seed=1, progressbar=False)
        seconds.append(time.perf_counter() - start)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def cold(function, *arguments):
    """Call in a fresh process, with empty compiler caches."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(PYTENSOR_FLAGS=f"base_compiledir={empty}", NUMBA_CACHE_DIR=empty)
        return in_a_new_process(function, *arguments)


def cost(names, fits, folder):
    header("Cost", "Model", "pm.sample, s", "Evidence, s", "Ratio", "Again, s", "Peak GB")
    for name in names:
        sampling = cold(timed_sampling, name, folder / "timed.pickle")
        (first, *again), memory = cold(timed_evidence, name, folder / "timed.pickle")
        warm = f"{again[0]:.1f}" if again else "not run"
        row(
            name,
            f"{sampling:.1f}",
            f"{first:.1f}",
            f"{first / sampling:.2f}",
            warm,
            f"{memory:.1f}",
        )


if __name__ == "__main__":
    sections = {"accuracy": accuracy, "smc": smc, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--models", nargs="+", default=[""], help="parts of the models' names")
    parser.add_argument("--fits", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="a folder for the draws and the peers' results")
    options = parser.parse_args()
    quiet()
    chosen = [name for name in MODELS if any(part in name for part in options.models)]
    with tempfile.TemporaryDirectory() as scratch:
        for section in options.sections:
            sections[section](chosen, options.fits, options.keep or Path(scratch))
