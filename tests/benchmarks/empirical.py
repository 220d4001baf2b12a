"""`empirical_bayes` beside lme4, glmmTMB, metafor and `pm.sample`.

Run `python -m tests.benchmarks.empirical [section ...]`. The default section is `compare`; the
others are `scale`, `coverage` and `workers`. Pass `--cpu` to count CPU time on a busy machine.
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
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

from pmdecide import empirical_bayes
from tests.benchmarks.common import ON_CPU, in_a_new_process, show, timed
from tests.conftest import SHARED_DATA
from tests.empirical import models, untuned

QUIET = {"random_seed": 1, "progressbar": False}
BUILDERS = {build.__name__: build for build in [*models.REFERENCE, *untuned.UNTUNED]}
BY_DEFAULT = ["rats", "schools", "sleepstudy", "cbpp", "toenail", "crossed", "binary_slopes"]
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


def cold(function, *arguments):
    """In a process that has imported everything and computed nothing."""
    return in_a_new_process(function, *arguments, start="fork")


def build(name):
    if BUILDERS[name] in untuned.UNTUNED:
        return BUILDERS[name]()
    return BUILDERS[name](lambda file: pd.read_csv(SHARED_DATA / file))


def fit_one(name):
    case = build(name)
    fit, seconds = timed(empirical_bayes, case.names, model=case.model, **QUIET)
    table = fit.summary()
    if isinstance(case, untuned.Untuned):
        estimate, errors, top = case.truth_near(table)
        truth, errors = (pd.Series(values, case.elements) for values in (estimate, errors))
    else:
        truth, top = pd.Series(case.estimate), case.log_maximum
        errors = pd.Series(case.standard_error, dtype=float)
    return table, truth, errors, fit.log_marginal_likelihood - top, seconds


def sample_one(name):
    options = {"cores": 1} if os.environ.get(ON_CPU) else {}
    return timed(pm.sample, model=build(name).model, chains=4, **QUIET, **options)[1]


def distance(estimate, truth, table):
    """The worst error in standard errors. On a boundary, half of the interval stands in."""
    scale = table["standard_error"].fillna((table["upper"] - table["lower"]) / 2)
    return ((estimate - truth).abs() / scale).dropna().max()


def in_r():
    """For each model and tool, the seconds and the estimates."""
    if not shutil.which("Rscript"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        tables = {name: BUILDERS[name]().data for name in ("crossed", "binary_slopes")}
        tables["schools"] = {"yi": models.SCHOOLS, "vi": models.SCHOOL_ERRORS**2}
        tables["baseball"] = {"yi": models.batting(), "vi": 1}
        for name, table in tables.items():
            pd.DataFrame(table).to_csv(Path(folder, f"{name}.csv"))
        for path in SHARED_DATA.glob("*.csv"):
            shutil.copy(path, folder)
        script, clock = (
            Path(__file__).with_suffix(".R"),
            "cpu" if os.environ.get(ON_CPU) else "wall",
        )
        run = subprocess.run(
            ["Rscript", script, folder, clock], capture_output=True, text=True, check=True
        )
    rows = [line.rstrip(", ").split(",") for line in run.stdout.splitlines()]
    return {(name, tool): [float(x) for x in numbers] for name, tool, *numbers in rows}


def compare(names):
    needs_data = {"rats", "pumps", "bcg", "bcg_reml", "toenail"}
    peers, accuracy, times = in_r(), [], []
    tools = ["lme4", "lme4 nAGQ=25", "glmmTMB", "metafor"]
    for name in (name for name in names if SHARED_DATA.exists() or name not in needs_data):
        table, truth, errors, log_error, seconds = cold(fit_one, name)
        spread = (table["standard_error"] / errors - 1).abs().max()
        row = [name, f"{distance(table['estimate'], truth, table):.4f}"]
        row += ["" if np.isnan(spread) else f"{spread:.1%}", f"{abs(log_error):.4f}"]
        sampling = cold(sample_one, name)
        costs = [name, f"{seconds:.1f}", f"{sampling:.1f}", f"{seconds / sampling:.2f}"]
        for tool in tools:
            found = peers.get((name, tool))
            theirs = found and pd.Series(found[1:], ORDER_IN_R.get(name, truth.index))
            row.append(f"{distance(theirs, truth, table):.3f}" if found else "")
            costs.append(f"{found[0]:.2f}" if found else "")
        accuracy.append(row)
        times.append(costs)
    ours = ["Estimate", "Standard error", "Log maximum"]
    show("Worst error, of estimates in standard errors", ["Model", *ours, *tools], accuracy)
    show("Seconds, cold", ["Model", "empirical_bayes", "pm.sample", "Ratio", *tools], times)


def grow_one(kind, groups):
    rng = np.random.default_rng(0)
    effect = rng.normal(0, 1, groups)
    if kind == "normal means":
        model, names = models.normal_means(effect + rng.normal(size=groups), 1.0), ["mu", "tau"]
    else:
        group = np.repeat(np.arange(groups), 4)
        design = np.column_stack([np.ones(len(group)), rng.normal(size=len(group))])
        y = rng.binomial(1, expit(design @ [-0.5, 1.0] + effect[group]))
        model, names = models.random_intercepts(design, group, y, centred=True), ["beta", "sd"]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = timed(empirical_bayes, names, model=model, **QUIET)[1]
    return f"{seconds:.1f}", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024


def scale(_):
    jobs = [(kind, n) for kind in ("normal means", "4 binary trials") for n in (100, 1000, 10_000)]
    rows = ([kind, f"{n:,}", *cold(grow_one, kind, n)] for kind, n in jobs)
    show("Growth", ["Each group", "Groups", "Seconds", "Added peak memory, MB"], rows)


def cover_one(groups, repeats):
    rng, covered = np.random.default_rng(groups), []
    for seed in range(repeats):
        theta = rng.normal(size=groups)
        data = theta + rng.normal(size=groups)
        model, options = models.normal_means(data, 1.0), QUIET | {"random_seed": seed}
        fit = empirical_bayes(["mu", "tau"], model=model, profile=False, **options)
        plug_in = fit.idata["posterior"]["theta"].quantile([0.025, 0.975], ["chain", "draw"])
        ends = [fit.shrinkage()[["lower", "upper"]].to_numpy().T, plug_in.to_numpy()]
        covered.append([np.mean((low <= theta) & (theta <= high)) for low, high in ends])
    errors = np.std(covered, axis=0) / np.sqrt(repeats)
    return [
        f"{mean:.1%} ± {error:.1%}"
        for mean, error in zip(np.mean(covered, axis=0), errors, strict=True)
    ]


def coverage(_):
    rows = (
        [groups, repeats, *cover_one(groups, repeats)] for groups, repeats in [(8, 100), (100, 25)]
    )
    show("Coverage of 95% intervals", ["Groups", "Data sets", "Printed", "Plug-in"], rows)


def workers(_):
    case, rows = build("crossed"), []
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(build_nothing, range(2)))
        for name, executor in [("none", None), ("2 processes", pool)]:
            start = time.perf_counter()
            fit = empirical_bayes(
                case.names, model=case.model, profile=True, executor=executor, **QUIET
            )
            rows.append(
                [name, f"{time.perf_counter() - start:.1f}", f"{float(fit.upper['item_sd']):.10f}"]
            )
    show(
        "All profiles of the crossed model", ["Executor", "Seconds", "Upper end for item_sd"], rows
    )


def build_nothing(_):
    """A job that makes a worker import this module."""
    time.sleep(1)


def main():
    sections = {f.__name__: f for f in (compare, scale, coverage, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=["compare"], metavar="section")
    parser.add_argument("--models", nargs="+", default=BY_DEFAULT, choices=[*BUILDERS, "all"])
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    if arguments.cpu:
        os.environ[ON_CPU] = "1"
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    for name in arguments.sections:
        sections[name](list(BUILDERS) if "all" in arguments.models else arguments.models)


if __name__ == "__main__":
    main()
