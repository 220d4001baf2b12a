"""Accuracy and cost of the tests: `python -m benchmarks.hypotheses [section ...]`."""

import argparse
import logging
import os
import warnings

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats import bayes_factor as kernel_bayes_factor
from scipy import special, stats

import pmdecide as dec
from benchmarks.common import ON_CPU, in_a_new_process, show, timed
from pmdecide.draws import posterior
from tests.hypotheses import common
from tests.hypotheses.test_equalities import CURVED, gap, over_seeds
from tests.models.contrasts import linear_log_bf10, means_model
from tests.models.eight_schools import (
    schools_log_bf10,
    schools_model,
)
from tests.models.multilevel_logistic import Multilevel
from tests.models.normal_mean import cauchy_log_bf10, normal_log_bf10, normal_posterior
from tests.models.sleep import sleep_log_bf10, sleep_model
from tests.models.variable_selection import Regression

QUIET = common.QUIET
WIDTHS = np.geomspace(0.1, 100, 20)
LOGISTIC = Multilevel()


def timed_fit(model):
    logging.getLogger("pymc").setLevel(logging.ERROR)
    cores = 1 if os.environ.get(ON_CPU) else None
    with warnings.catch_warnings(action="ignore"):
        return timed(pm.sample, model=model, chains=4, cores=cores, **QUIET)


def distance():
    def rows():
        for slab, prior in [("normal", stats.norm()), ("cauchy", stats.cauchy())]:
            for sds in (0, 2, 4, 6, 10):
                # The null lies this many posterior standard deviations out.
                z = sds * 2**0.5 if slab == "normal" else float(sds)
                fit = getattr(common, f"{slab}_mean")(z)
                exact = (normal_log_bf10 if slab == "normal" else cauchy_log_bf10)(z)
                result = common.factor(fit, {"delta": 0})
                groups = {"posterior": fit[1], "prior": common.scalar_draws("delta", prior)}
                with warnings.catch_warnings(action="ignore"):
                    kernel = kernel_bayes_factor(xr.DataTree.from_dict(groups), "delta")["delta"]
                theirs = kernel["BF10"] if isinstance(kernel, dict) else kernel.sel(bf_type="BF10")
                error = f"{result.log_bf10 - exact:+.4f} ± {result.mcse:.4f}"
                yield slab, sds, f"{exact:.3f}", error, f"{np.log(float(theirs)) - exact:+.2f}"

    headings = ["Slab", "Standard deviations out", "log BF10", "pmdecide's error", "ArviZ's error"]
    show("An atom at any distance", headings, rows())

    def regions():
        for sds in (0, 3, 6, 20):
            after = normal_posterior(sds * 2**0.5, 1)
            exact, fit = after.logsf(0) - after.logcdf(0), common.normal_mean(sds * 2**0.5)
            result, seconds = timed(common.factor, fit, lambda d: d["delta"] < 0)
            error = f"{result.log_bf10 - exact:+.4f} ± {result.mcse:.4f}"
            yield sds, int((fit[1]["delta"] < 0).sum()), f"{exact:.3f}", error, f"{seconds:.1f}"

    headings = ["Standard deviations out", "Draws inside", "log BF10", "Error", "Seconds"]
    show("A region at any distance", headings, regions())


CASES = {
    "Sleep t-test": (sleep_model, {"delta": 0}, "width", sleep_log_bf10),
    "Eight schools": (lambda: schools_model(False), {"tau": 0}, "scale", schools_log_bf10),
    "Logistic, 100 groups, 1,000 rows": (
        LOGISTIC.model,
        {"beta[0]": 0},
        "width",
        LOGISTIC.log_bf10,
    ),
}


def cold_case(name):
    build, null, varied, exact = CASES[name]
    model = build()
    idata, fit = timed_fit(model)
    result, atom = timed(lambda: dec.bayes_factor(idata, null, model=model, **QUIET))
    found, curve = timed(lambda: dec.prior_sensitivity(result, {varied: WIDTHS}, **QUIET))
    error = f"{abs(found.curve['log_bf10'] - exact(WIDTHS)).max().item():.3f}"
    estimate = f"{result.log_bf10:.4f} ± {result.mcse:.4f}"
    return (
        [name, f"{fit:.1f}", f"{atom:.1f}", f"{atom / fit:.2f}", estimate],
        [name, f"{curve:.1f}", f"{curve / fit:.2f}", found.refits, error],
    )


def cost():
    atoms, curves = zip(*(in_a_new_process(cold_case, name) for name in CASES), strict=True)
    headings = ["Model", "pm.sample (s)", "bayes_factor (s)", "In fits", "log BF10"]
    show("One atom, first call in a new process", headings, atoms)
    headings = ["Model", "Seconds", "In fits", "Refits", "Largest error in log BF10"]
    show("A curve over 20 widths from 0.1 to 100, with its bound", headings, curves)


def selection():
    def largest_error(found, exact):
        return f"{abs(found - exact).max().item():.4f}"

    def rows():
        for count, slab in ((10, 1.0), (10, 10.0), (50, 1.0)):
            problem = Regression.simulated(count, slab)
            model = problem.model()
            idata, fit = timed_fit(model)
            result, seconds = timed(dec.spike_and_slab, idata, "beta", model=model, **QUIET)
            if count > 10:
                exact, theirs = problem.collapsed_gibbs(1000)[0], ["not run"] * 2
            else:
                exact = special.expit(problem.exact()[0])
                indicators, their_seconds = timed_fit(problem.model(indicators=True))
                shares = posterior(indicators)["included"].mean(["chain", "draw"])
                theirs = [f"{their_seconds:.1f}", largest_error(shares, exact)]
            ours = largest_error(result.inclusion["beta"], exact)
            yield count, slab, f"{seconds:.1f}", f"{seconds / fit:.1f}", ours, *theirs

    headings = ["Predictors", "Slab sd", "Seconds", "In fits", "Largest error"]
    show("Spike and slab", [*headings, "Indicators (s)", "Their largest error"], rows())


def equalities():
    def far():
        for sds in (1, 6, 15):
            model, draws, *exact = means_model([0.0, 0.443 * sds, 0.5])
            result, seconds = timed(common.factor, (model, draws), dec.Equal(gap))
            value = linear_log_bf10(*exact, [-1, 1, 0])
            error = f"{result.log_bf10 - value:+.4f} ± {result.mcse:.4f}"
            yield sds, f"{value:.3f}", error, f"{seconds:.1f}"

    headings = ["Standard deviations out", "log BF10", "Error", "Seconds"]
    show("A contrast at any distance", headings, far())

    def curved():
        for name in CURVED:
            (results, exact), seconds = timed(over_seeds, name)
            values, errors = np.transpose([(each.log_bf10, each.mcse) for each in results])
            z = np.sqrt(np.mean(((values - exact) / errors) ** 2))
            figures = f"{exact:.3f}", f"{errors.mean():.4f}", f"{z:.2f}"
            yield results[0].null, *figures, f"{seconds / len(results):.1f}"

    headings = ["Equality", "log BF10", "Reported error", "Actual over reported", "Seconds"]
    show("Curved equalities", headings, curved())


SECTIONS = {section.__name__: section for section in (distance, equalities, cost, selection)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--cpu", action="store_true", help="CPU seconds, with one core to sample")
    arguments = parser.parse_args()
    if arguments.cpu:
        os.environ[ON_CPU] = "1"
    for name in arguments.sections or SECTIONS:
        SECTIONS[name]()
