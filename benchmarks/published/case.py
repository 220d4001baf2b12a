"""What the benchmark knows of a model, its sources of data, and parts that models share."""

import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

from benchmarks.published import reference as ref

ORDERED = pm.distributions.transforms.ordered

# Variables of the environment that name the two folders of data.
POSTERIORDB, SHARED_DATA = "POSTERIORDB", "PMDECIDE_DATA"


@dataclass(frozen=True)
class Published:
    """A model with two atoms to test, and either `exact` or `twin` to check the answers by.

    `exact(null)` gives the log evidence under an atom, or under none for `{}`, with its error.
    `twin()` builds the same model in another parameterisation.
    """

    model: pm.Model
    nulls: tuple[dict, dict]
    hyperparameters: list[str] | None = None
    exact: Callable | None = None
    twin: Callable | None = None


class MissingData(Exception):
    """The data are not distributed with pmdecide, and were not found."""


def posteriordb(name):
    folder = Path(os.environ.get(POSTERIORDB, "posteriordb"))
    path = folder / "posterior_database" / "data" / "data" / f"{name}.json.zip"
    if not path.exists():
        raise MissingData("name a checkout of stan-dev/posteriordb with --posteriordb")
    with zipfile.ZipFile(path) as archive:
        fields = json.loads(archive.read(f"{name}.json"))
    return {field: np.array(values) for field, values in fields.items()}


def shared_csv(name):
    beside = Path(__file__).resolve().parents[3] / "shared" / "data"
    path = Path(os.environ.get(SHARED_DATA, beside)) / name
    if not path.exists():
        raise MissingData(f"name the folder that holds {name} with --data")
    return pd.read_csv(path)


def codes(labels):
    return pd.factorize(np.asarray(labels), sort=True)[0]


def indicators(labels):
    index = codes(labels)
    return np.eye(index.max() + 1)[index]


class Terms:
    """The columns of a regression, whose coefficients `beta` have independent normal priors."""

    def __init__(self, sd, **columns):
        self.names = list(columns)
        self.design = np.column_stack(np.broadcast_arrays(*columns.values())).astype(float)
        self.sd = np.broadcast_to(sd, len(columns)).astype(float)

    def predictor(self):
        """Add `beta` to the model in context, and return the linear predictor."""
        pm.modelcontext(None).add_coord("term", self.names)
        return pm.math.dot(self.design, pm.Normal("beta", 0, self.sd, dims="term"))

    def under(self, null):
        """The design and the priors' sds, without the coefficients that `null` sets to zero."""
        kept = [null.get(f"beta[{name}]") != 0 for name in self.names]
        return self.design[:, kept], self.sd[kept]


def effects(name, sd, size, centred=False):
    if centred:
        return pm.Normal(name, 0, sd, shape=size)
    return sd * pm.Normal(f"{name}_z", shape=size)


def correlated_effects(name, groups, width, sd, eta=2, centred=False):
    root = pm.LKJCholeskyCov(name, n=width, eta=eta, sd_dist=sd)[0]
    if centred:
        return pm.MvNormal(f"{name}_effect", np.zeros(width), chol=root, shape=(groups, width))
    return pm.Normal(f"{name}_z", shape=(groups, width)) @ root.T


def crossed_slopes(y, terms, x, subjects, items, nulls):
    """The linear model with an intercept and a correlated slope for each subject and each item."""
    groups = {"subject": codes(subjects), "item": codes(items)}
    with pm.Model() as model:
        mean = terms.predictor()
        for name, index in groups.items():
            sds = pm.HalfNormal.dist(0.5, shape=2)
            own = correlated_effects(name, index.max() + 1, 2, sds)[index]
            mean += own[:, 0] + own[:, 1] * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=y)

    def exact(null):
        design, widths = terms.under(null)
        fit = ref.LinearModel(y, design, *(ref.slopes(indicators(i), x) for i in groups.values()))

        def log_likelihood(sds, rho, sigma):
            roots = map(ref.cholesky_of, np.hsplit(sds, 2), np.hsplit(rho, 2))
            return fit(sigma, widths, *roots)

        priors = {
            "sds": stats.halfnorm(0, np.full(4, 0.5)),
            "rho": ref.lkj_correlation(np.full(2, 2)),
            "sigma": stats.halfnorm(),
        }
        return ref.integrate(log_likelihood, priors, null)

    return Published(model, nulls, ["beta", *groups, "sigma"], exact)
