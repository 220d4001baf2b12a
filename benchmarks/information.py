"""The value of information against exact values, and beside the default method of R's voi."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats

import pmdecide as dec
from benchmarks.common import ON_CPU, show, timed
from tests.decisions.common import SHAPE, dataset
from tests.decisions.studies import FAMILIES
from tests.decisions.test_information import launch


def value_of(expected):
    return np.maximum(expected, 0).mean() - max(expected.mean(), 0)


def cases():
    """The expected gain given standard normal inputs, and their number. Noise of sd 2 is added."""
    return {
        "Linear, 1 input": (lambda a: 1 + a, 1),
        "Curved, 1 input": (lambda a: 3 * special.expit(4 * a - 2) - a**2 / 2, 1),
        "Irrelevant, 2 inputs": (lambda a, b: 0.1 + 0 * a, 2),
        "Product, 2 inputs": (lambda a, b: 0.3 + a * b, 2),
        "Effect x price less cost, 3 inputs": (
            lambda a, b, c: 4 * special.expit(a) * np.exp(b / 3) - 1.5 * np.exp(c / 2),
            3,
        ),
        "Linear and product, 4 inputs": (lambda a, b, c, d: 0.5 + a / 2 + b * c - d / 3, 4),
    }


def in_r(tables):
    """The value and the seconds for each table, or nothing without R and mgcv."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        for i, table in enumerate(tables):
            table.to_csv(Path(folder, f"{i:03}"), index=False)
        clock = "cpu" if os.environ.get(ON_CPU) else "wall"
        command = ["Rscript", Path(__file__).with_suffix(".R"), folder, clock]
        run = subprocess.run(command, capture_output=True, text=True)
    if "no package called" in run.stderr:
        return None
    run.check_returncode()
    return np.array([line.split()[1:] for line in run.stdout.splitlines()], float)


def beside_voi(full):
    def rows():
        for name, (expected, size) in cases().items():
            points = stats.norm.ppf(stats.qmc.Sobol(size, seed=0).random(2**20).clip(1e-12))
            truth, names = value_of(expected(*points.T)), list("abcd"[:size])
            ours, tables = [], []
            for seed in range((30 if size < 4 else 8) * (1 + 3 * full)):
                *inputs, noise = np.random.default_rng(seed).normal(size=(size + 1, *SHAPE))
                columns = dict(zip(names, inputs, strict=True), gain=expected(*inputs) + 2 * noise)
                tables.append(pd.DataFrame({key: x.ravel() for key, x in columns.items()}))
                decision = dec.decide(
                    dataset(**columns), utility=lambda d, a: a * d["gain"], actions=[0, 1]
                )
                found, seconds = timed(dec.value_of_information, decision, names)
                ours.append((found.value, seconds, found.mcse))

            def scores(runs, truth=truth):
                error = np.sqrt(np.mean((runs[:, 0] - truth) ** 2))
                return f"{error:.4f}", f"{np.median(runs[:, 1]):.2g}"

            ours, theirs = np.array(ours), in_r(tables)
            peer = ("", "") if theirs is None else scores(theirs)
            yield name, len(ours), f"{truth:.4f}", f"{ours[:, 2].mean():.4f}", *scores(ours), *peer

    columns = ["Expected gain", "Samples", "Exact", "Reported error", "RMSE", "Seconds"]
    show("Beside voi's method", [*columns, "GAM, RMSE", "GAM, seconds"], rows())


def raw_observations(full):
    import pymc as pm

    with pm.Model() as model:
        pm.Cauchy("y", pm.Normal("a") + pm.Data("x", np.zeros(1)), 3)
    by_model = dec.Predict("y", data=lambda size: {"x": np.zeros(size)})
    studies = [("Cauchy, by the likelihood", FAMILIES["Cauchy"], by_model)]
    names = ["normal", "Cauchy", "a narrow fifth", "Cauchy scale"]
    names = FAMILIES if full else names
    studies += [(name, FAMILIES[name], FAMILIES[name].experiment) for name in names]

    def rows():
        for name, family, experiment in studies:
            truth, runs = family.exact(0.25, count=40_000)[0], []
            for seed in range(20):
                draws = dataset(a=np.random.default_rng(seed).normal(size=SHAPE))
                decision = launch(draws, lambda d: d["a"] - 0.25)
                options = {"experiment": experiment, "sizes": family.size, "model": model}
                found, seconds = timed(
                    dec.value_of_information,
                    decision,
                    **options,
                    random_seed=seed,
                    progressbar=False,
                )
                runs.append((found.value, found.mcse, seconds))
            value, error, seconds = np.transpose(runs)
            numbers = truth, value.mean(), np.sqrt(np.mean((value - truth) ** 2)), error.mean()
            covered = (abs(value - truth) < 2 * error).sum()
            yield name, *(f"{x:.3f}" for x in numbers), covered, f"{np.median(seconds):.1f}"

    columns = ["Study", "Exact", "Mean", "RMSE", "Reported error", "Within 2 errors", "Seconds"]
    show("Raw observations", columns, rows())
