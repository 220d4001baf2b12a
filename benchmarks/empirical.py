"""`empirical_bayes` beside lme4, glmmTMB, metafor and `pm.sample`.

Run `python -m benchmarks.empirical [section ...]`. The sections are `large`, `compare`, `scale`,
`coverage` and `workers`, and all run by default. Pass `--models all` to compare every model, or the
names of some, and `--cpu` to count CPU time on a busy machine.
"""

import argparse
import logging
import os
import resource
import shutil
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

from benchmarks.common import ON_CPU, header, in_a_new_process, row, show, timed
from pmdecide import empirical_bayes
from pmdecide.empirical.profiles import profiles_of
from tests.conftest import SHARED_DATA
from tests.models import large_mixed
from tests.models import published_hierarchies as published
from tests.models.large_mixed import crossed, nested, simulated
from tests.models.latent_processes import LATENT_PROCESSES
from tests.models.marginal_likelihoods import WithMaximum
from tests.models.mixed_models import MIXED_MODELS
from tests.rules.test_executors import local_cluster

QUIET = {"random_seed": 1, "progressbar": False}
BUILDERS = {b.__name__: b for b in [*published.PUBLISHED, *MIXED_MODELS, *LATENT_PROCESSES]}
# `pm.sample` takes most of the time, so by default it is run on these alone.
TIMED = ["schools", "toenail", "crossed", "dirichlet_counts", "four_slopes_counts"]
TIMED += ["gp_counts", "hsgp_counts"]
FITTED = [*(build.__name__ for build in published.PUBLISHED), "binary_slopes", *TIMED[2:]]
ORDER_IN_R = {
    "sleepstudy": [
        "beta[0]",
        "beta[1]",
        "chol_stds[0]",
        "chol_stds[1]",
        "chol_corr[0, 1]",
        "sigma",
    ],
    "cbpp": [*(f"beta[{i}]" for i in range(4)), "sd"],
    "toenail": [*(f"beta[{i}]" for i in range(4)), "sd"],
}


CENTRED, PLAIN, BAMBI = "centred", "non-centred", "Bambi"
TWO_SLOPES = {"a": ["x0"], "b": ["x0"]}
# The code was tuned on these, and on none of those that follow.
TUNED = {
    "insteval": (large_mixed.insteval, [CENTRED, BAMBI]),
    "nested": (lambda: simulated(nested(200_000, a=20_000, b=2000), 3), [CENTRED]),
    "slopes": (lambda: simulated(crossed(100_000, a=5000), 3, {"a": ["x0"]}), [PLAIN]),
    "many_fixed": (lambda: simulated(crossed(30_000, a=2000, b=400), 25), [PLAIN]),
    "verbagg": (large_mixed.verbagg, [PLAIN, BAMBI]),
    "crossed_counts": (
        lambda: simulated(crossed(5000, a=500, b=100), 2, family="poisson"),
        [CENTRED],
    ),
    "nested_counts": (
        lambda: simulated(nested(5000, a=1000, b=60), 2, family="poisson"),
        [CENTRED],
    ),
    "binary_groups": (
        lambda: simulated(crossed(20_000, a=2000), 3, family="binomial", sd=1.2),
        [PLAIN],
    ),
    "binary_two_slopes": (
        lambda: simulated(crossed(6000, a=150, b=40), 2, TWO_SLOPES, "binomial", seed=6),
        [PLAIN],
    ),
}
UNTUNED = {
    "three_crossed": (
        lambda: simulated(crossed(50_000, a=3000, b=600, c=40), 2, reml=True, seed=1),
        [BAMBI],
    ),
    "crossed_slopes": (
        lambda: simulated(crossed(20_000, a=600, b=200), 2, TWO_SLOPES, seed=2),
        [CENTRED],
    ),
    "three_nested": (
        lambda: simulated(nested(150_000, a=30_000, b=5000, c=400), 4, reml=True, seed=3),
        [PLAIN],
    ),
    "three_slopes": (
        lambda: simulated(crossed(40_000, a=1500), 3, {"a": ["x0", "x1", "x2"]}, seed=4),
        [CENTRED],
    ),
    "crossed_binary": (
        lambda: simulated(crossed(12_000, a=800, b=40), 4, family="binomial", sd=0.9, seed=5),
        [CENTRED],
    ),
}
LARGE = TUNED | UNTUNED


def cold(function, *arguments):
    """In a process that has imported everything and computed nothing."""
    return in_a_new_process(function, *arguments, start="fork")


def untimed(function, *arguments):
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        return list(pool.map(function, *arguments))


def build(name):
    if BUILDERS[name] not in published.PUBLISHED:
        return BUILDERS[name]()
    return BUILDERS[name](lambda file: pd.read_csv(SHARED_DATA / file))


def printed(names, model):
    """With the profiles and draws behind its printout."""
    fit = empirical_bayes(names, model=model, **QUIET)
    repr(fit)
    return fit


def fit_one(name):
    case = build(name)
    fit, seconds = timed(printed, case.names, case.model)
    return fit.summary(), fit.log_marginal_likelihood, seconds


def truth_of(name, table):
    """The true estimates, standard errors and maximum."""
    case = build(name)
    if isinstance(case, WithMaximum):
        errors = pd.Series(case.standard_error, dtype=float)
        return pd.Series(case.estimate), errors, case.log_maximum
    estimate, errors, top = case.truth_near(table)
    return pd.Series(estimate, case.elements), pd.Series(errors, case.elements), top


def sample_one(name):
    options = {"cores": 1} if os.environ.get(ON_CPU) else {}
    return timed(pm.sample, model=build(name).model, chains=4, **QUIET, **options)[1]


def distance(estimate, truth, table):
    """The worst error in standard errors. On a boundary, half of the interval stands in."""
    scale = table["standard_error"].fillna((table["upper"] - table["lower"]) / 2)
    return ((estimate - truth).abs() / scale).dropna().max()


def in_r(tables):
    """For each model and tool, the seconds and the estimates."""
    if not shutil.which("Rscript"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        for name, table in tables.items():
            pd.DataFrame(table).to_csv(Path(folder, f"{name}.csv"))
        clock = "cpu" if os.environ.get(ON_CPU) else "wall"
        command = ["Rscript", Path(__file__).with_suffix(".R"), folder, clock]
        run = subprocess.run(command, capture_output=True, text=True, check=True)
    rows = [line.rstrip(", ").split(",") for line in run.stdout.splitlines()]
    return {(name, tool): [float(x) for x in numbers] for name, tool, *numbers in rows}


def small_tables():
    made_up = ("crossed", "binary_slopes", "four_slopes_counts")
    tables = {name: BUILDERS[name]().data for name in made_up}
    tables["schools"] = {"yi": published.SCHOOLS, "vi": published.SCHOOL_ERRORS**2}
    tables["baseball"] = {"yi": published.batting(), "vi": 1}
    return tables | {path.stem: pd.read_csv(path) for path in SHARED_DATA.glob("*.csv")}


def large_in_r(cases):
    jobs = [
        {"model": name, "formula": case.formula, "family": case.family, "reml": case.reml}
        for name, case in cases.items()
    ]
    found = in_r({"jobs": jobs} | {name: case.table for name, case in cases.items()})
    return {name: numbers for (name, _), numbers in found.items()}


def fit_large(name, form, theirs):
    """The seconds, and the worst gaps in standard errors: to R, and to the exact maximum."""
    case = LARGE[name][0]()
    fit, seconds = timed(empirical_bayes, **case.written(form), **QUIET)
    table = fit._deferred.estimates.table(fit._deferred.solution.errors, {}, fit.level)
    ours = table[["estimate", "standard_error"]].copy()
    for variable, values in fit._deferred.fixed_effects.get("estimate", {}).items():
        labels = [f"{variable}[{i}]" for i in range(values.size)] if values.ndim else [variable]
        errors = fit._deferred.fixed_effects["standard_error"][variable]
        for label, *cells in zip(labels, np.ravel(values), np.ravel(errors), strict=True):
            ours.loc[label] = cells
    ours = ours.loc[case.elements(form)]
    gap = (np.abs(ours["estimate"] - theirs[2:]) / ours["standard_error"]).max()
    if case.family == "gaussian":
        return seconds, gap, f"{fit.log_marginal_likelihood - theirs[1]:+.4f} in the log"
    has_reference = list(case.random.values()) == [[], []] and form != BAMBI
    return seconds, gap, f"{large_mixed.exact_error(case, fit):.3f}" if has_reference else ""


def large(names):
    """The time to the estimates and their standard errors, beside lmer's or glmmTMB's."""
    import_module("pmdecide.empirical.fit")
    columns = ["Model", "Written", "R, s", "Ours, s", "Ratio", "Gap to R", "Check"]
    for title, models in [("Tuned on", TUNED), ("Not tuned on", UNTUNED)]:
        chosen = {name: models[name][0]() for name in models if name in names or not names}
        header(title, *columns)
        for name, theirs in (large_in_r(chosen) if chosen else {}).items():
            for form in models[name][1]:
                seconds, gap, check = cold(fit_large, name, form, theirs)
                times = [f"{x:.2f}" for x in (theirs[0], seconds, seconds / theirs[0])]
                row(name, form, *times, f"{gap:.3f}", check)


def compare(names):
    names = [name for name in names if name in BUILDERS]
    names, sampled = (names, names) if names else (FITTED, TIMED)
    needs_data = {"rats", "pumps", "bcg", "bcg_reml", "toenail"}
    names = [name for name in names if SHARED_DATA.exists() or name not in needs_data]
    peers, accuracy, times = in_r(small_tables()), [], []
    tools = ["lme4", "lme4 nAGQ=25", "glmmTMB", "metafor"]
    fits = [cold(fit_one, name) for name in names]
    truths = untimed(truth_of, names, [table for table, *_ in fits])
    for name, (table, found, seconds), (truth, errors, top) in zip(
        names, fits, truths, strict=True
    ):
        spread = (table["standard_error"] / errors - 1).abs().max()
        cells = [name, f"{distance(table['estimate'], truth, table):.4f}"]
        cells += ["" if np.isnan(spread) else f"{spread:.1%}", f"{abs(found - top):.4f}"]
        costs = [name, f"{seconds:.1f}", "", ""]
        if name in sampled:
            sampling = cold(sample_one, name)
            costs[2:] = f"{sampling:.1f}", f"{seconds / sampling:.2f}"
        for tool in tools:
            found = peers.get((name, tool))
            theirs = found and pd.Series(found[1:], ORDER_IN_R.get(name, truth.index))
            cells.append(f"{distance(theirs, truth, table):.3f}" if found else "")
            costs.append(f"{found[0]:.2f}" if found else "")
        accuracy.append(cells)
        times.append(costs)
    ours = ["Estimate", "Standard error", "Log maximum"]
    show("Worst error, of estimates in standard errors", ["Model", *ours, *tools], accuracy)
    show("Seconds, cold", ["Model", "empirical_bayes", "pm.sample", "Ratio", *tools], times)


def grow_one(kind, groups):
    rng = np.random.default_rng(0)
    effect = rng.normal(0, 1, groups)
    if kind == "normal means":
        model, names = published.normal_means(effect + rng.normal(size=groups), 1.0), ["mu", "tau"]
    else:
        group = np.repeat(np.arange(groups), 4)
        design = np.column_stack([np.ones(len(group)), rng.normal(size=len(group))])
        y = rng.binomial(1, expit(design @ [-0.5, 1.0] + effect[group]))
        model, names = published.random_intercepts(design, group, y, centred=True), ["beta", "sd"]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = timed(printed, names, model)[1]
    return f"{seconds:.1f}", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024


def scale(_):
    jobs = [(kind, n) for kind in ("normal means", "4 binary trials") for n in (100, 1000, 10_000)]
    rows = ([kind, f"{n:,}", *cold(grow_one, kind, n)] for kind, n in jobs)
    show("Growth", ["Each group", "Groups", "Seconds", "Added peak memory, MB"], rows)


def cover_one(groups, seed):
    rng = np.random.default_rng([groups, seed])
    theta = rng.normal(size=groups)
    model = published.normal_means(theta + rng.normal(size=groups), 1.0)
    fit = empirical_bayes(
        ["mu", "tau"], model=model, profile=False, **QUIET | {"random_seed": seed}
    )
    plug_in = fit.idata["posterior"]["theta"].quantile([0.025, 0.975], ["chain", "draw"])
    ends = [fit.shrinkage()[["lower", "upper"]].to_numpy().T, plug_in.to_numpy()]
    return [np.mean((low <= theta) & (theta <= high)) for low, high in ends]


def coverage(_):
    rows = []
    for groups, repeats in [(8, 100), (100, 25)]:
        covered = np.transpose(untimed(cover_one, [groups] * repeats, range(repeats)))
        cells = [f"{x.mean():.1%} ± {x.std() / np.sqrt(repeats):.1%}" for x in covered]
        rows.append([groups, repeats, *cells])
    show("Coverage of 95% intervals", ["Groups", "Data sets", "Printed", "Plug-in"], rows)


def workers(_):
    """The profiles alone, since the rest of a fit does not use the executor."""
    case, rows = build("item_response"), []

    def profiled(executor):
        spent = []
        if executor:
            list(executor.map(prepare, range(2)))

        def timed_profiles(*arguments):
            start = time.perf_counter()
            found = profiles_of(*arguments)
            spent.append(time.perf_counter() - start)
            return found

        options = {"profile": True, "draws": 100, "executor": executor}
        with mock.patch("pmdecide.empirical.deferred.profiles_of", timed_profiles):
            fit = empirical_bayes(case.names, model=case.model, **options, **QUIET)
            fit.summary()
        return fit, spent[0]

    def add(label, executor):
        fit, seconds = profiled(executor)
        same = "yes" if fit.summary().equals(alone.summary()) else "no"
        rows.append([label, f"{seconds:.1f}", f"{baseline / seconds:.2f}x", same])

    alone, baseline = profiled(None)
    rows.append(["None", f"{baseline:.1f}", "1x", ""])
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        add("2 processes", pool)
    with local_cluster(n_workers=2) as cluster, cluster.get_client() as client:
        add("2 Dask workers", client.get_executor())
    columns = ["Executor", "Seconds", "Speed-up", "Same result"]
    show("The 20 profiles of item_response", columns, rows)


def prepare(_):
    """A job that makes a worker import the libraries, and lasts so that each worker gets one."""
    import_module("pmdecide.empirical.fit")
    time.sleep(1)


def main():
    sections = {f.__name__: f for f in (large, compare, scale, coverage, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections), metavar="section")
    parser.add_argument("--models", nargs="+", default=[], choices=[*BUILDERS, *LARGE, "all"])
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.cpu:
        os.environ[ON_CPU] = "1"
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    for name in arguments.sections:
        sections[name]([*BUILDERS, *LARGE] if "all" in arguments.models else arguments.models)


if __name__ == "__main__":
    main()
