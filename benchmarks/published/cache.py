"""What does not depend on pmdecide: draws, the time that they took, and exact values."""

import pickle
import time
from typing import NamedTuple

import pymc as pm


class Seconds(NamedTuple):
    cpu: float
    wall: float


def clocked(function, *arguments, **options):
    cpu, wall = time.process_time(), time.perf_counter()
    found = function(*arguments, **options)
    return found, Seconds(time.process_time() - cpu, time.perf_counter() - wall)


def sample(model, **options):
    return pm.sample(
        model=model, chains=4, nuts_sampler="nutpie", random_seed=1, progressbar=False, **options
    )


class Cache:
    """One model's files in `folder`. Each read gives new objects, which pmdecide has not seen."""

    def __init__(self, build, folder):
        self.build, self.name, self.folder = build, build.__name__, folder

    def path(self, what):
        return self.folder / f"{self.name} {what}.pickle"

    def kept(self, what, compute):
        path = self.path(what)
        if not path.exists():
            # Another process may be reading the folder.
            partial = path.with_suffix(".partial")
            partial.write_bytes(pickle.dumps(compute()))
            partial.replace(path)
        return pickle.loads(path.read_bytes())

    def fit(self):
        """The draws, and the time of `pm.sample` once a short run has warmed the compilers."""

        def compute():
            sample(self.build().model, tune=10, draws=2, compute_convergence_checks=False)
            return clocked(sample, self.build().model)

        return self.kept("fit", compute)

    def twin_draws(self):
        return self.kept("twin", lambda: sample(self.build().twin()))

    def exact(self):
        """The log evidence and its error: of the whole model, and under each atom."""

        def compute():
            case = self.build()
            return [case.exact(null) for null in ({}, *case.nulls)]

        return self.kept("exact", compute)

    def fill(self):
        self.fit()
        return self.exact() if self.build().exact else self.twin_draws()
