"""Optimal stopping beside dynamic programming: `python -m benchmarks.stopping [part ...]`."""

import sys

import numpy as np

from benchmarks.common import header, row, timed
from tests.decisions.sequential import EXACT, Binomial, Normal


def accuracy():
    header(
        "Accuracy", "Problem", "Exact gain", "Reported", "Share that the policy earns", "Seconds"
    )
    for name, problem in EXACT.items():
        plan, seconds = timed(problem.plan, problem.decision())
        exact, reported = problem.exact(), f"{plan.value:.4f} ± {plan.mcse:.4f}"
        row(name, f"{exact:.5f}", reported, f"{problem.exact(plan) / exact:.1%}", f"{seconds:.1f}")


def honesty(count=100):
    header("Errors", "Problem", "Autocorrelation", "Mean z", "Root mean square z", "Within 2")
    problems = {
        "normal": (Normal(0.3, 2, (1,) * 4, 0.03), 0.8),
        "two arms": (Binomial(((3, 7), (4, 7)), (10,) * 4, 0.0008), 0),
    }
    for name, (problem, rho) in problems.items():
        decisions = (problem.decision(seed, (4, 250), rho) for seed in range(count))
        plans = [problem.plan(own, random_seed=seed) for seed, own in enumerate(decisions)]
        exact = problem.exact()
        z = np.array([(plan.going_on.value - exact) / plan.going_on.mcse for plan in plans])
        within = f"{(abs(z) <= 2).sum()} of {count}"
        row(name, rho, f"{z.mean():.2f}", f"{np.sqrt(np.mean(z**2)):.2f}", within)


def speed():
    header("Four arms", "Looks", "Seconds", "Gain", "Over the best fixed size")
    for looks in (3, 30, 300):
        problem = Binomial(((30, 970),) * 4, (15_000 // looks,) * looks, 5e-8)
        plan, seconds = timed(problem.plan, problem.decision())
        ahead = f"{plan.advantage.value:.6f} ± {plan.advantage.mcse:.6f}"
        row(looks, f"{seconds:.1f}", f"{plan.value:.5f} ± {plan.mcse:.5f}", ahead)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["accuracy", "honesty", "speed"]:
        {"accuracy": accuracy, "honesty": honesty, "speed": speed}[part]()
