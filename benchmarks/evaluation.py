"""What the checks against PyTensor cost, in CPU time: `python -m benchmarks.evaluation`."""

import time
from functools import partial

import numpy as np

import pmdecide as dec
from benchmarks.common import header, row
from pmdecide.model.graph import checking
from tests.evidence.common import sampled
from tests.jobs import JOBS, QUIET, Shops
from tests.model import graphs

CALLS = ["decide, with Predict", "marginal_likelihood", "bayes_factor, an atom", "empirical_bayes"]
MODELS = [graphs.hierarchical_glm, graphs.gaussian_process, graphs.recursive_variance]


def measure(label, call):
    agrees, checks = checking.agrees, []

    def timed_check(*arguments):
        start = time.thread_time()
        verdict = agrees(*arguments)
        checks.append((time.thread_time() - start, verdict))
        return verdict

    checking.agrees, start = timed_check, time.process_time()
    try:
        call()
    finally:
        checking.agrees = agrees
    whole, (seconds, verdicts) = time.process_time() - start, np.transpose(checks)
    cells = f"{whole:.2f}", f"{seconds.sum():.3f}", f"{seconds.sum() / whole:.0%}"
    row(label, *cells, len(checks), int((verdicts == 0).sum()))


def main():
    # The first call of a process also imports PyMC.
    JOBS["marginal_likelihood"](Shops(shops=3, rows=30))
    header("Checks", "Call", "Whole, s", "Checks, s", "Share", "Points checked", "Contradicted")
    for shops, rows in [(8, 80), (100, 10_000)]:
        for name in CALLS:
            case = Shops(shops=shops, rows=rows)
            _ = case.model, case.posterior
            measure(f"{name}, {rows:,} rows", partial(JOBS[name], case))
    for builder in MODELS:
        draws, model = sampled(graphs.build(builder)), graphs.build(builder)
        label = f"marginal_likelihood, {builder.__name__.replace('_', ' ')}"
        measure(label, partial(dec.marginal_likelihood, draws, model=model, **QUIET))


if __name__ == "__main__":
    main()
