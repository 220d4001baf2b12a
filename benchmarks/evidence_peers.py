"""Other estimators of the log marginal likelihood."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pymc as pm
from scipy.special import logsumexp

from pmdecide.inference.bridge import Pair
from pmdecide.inference.flow.linear import fit_stretch
from pmdecide.inference.flow.proposal import Proposal


def r_bridgesampling(density, draws):
    """The package's normal and Warp-III estimates, with its defaults. NaN where it fails."""
    chains, _, size = draws.shape
    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), []
        draws.tofile(folder / "draws")
        command = [
            "Rscript",
            Path(__file__).with_name("bridgesampling.R"),
            name,
            f"{size}",
            f"{chains}",
        ]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as r:
            for line in r.stdout:
                if line.startswith("evaluate"):
                    values = density.log_density(np.fromfile(folder / "points").reshape(-1, size))
                    np.where(np.isnan(values), -np.inf, values).tofile(folder / "values")
                    print(file=r.stdin, flush=True)
                elif line.startswith("result"):
                    found.append(float(line.split()[1]))
    return found


def dense_from_gradients(density, draws, rng):
    """One normal proposal fitted to draws and gradients, cross-fitted, with 4000 draws a half."""
    chains, _, size = draws.shape
    parts = [part.reshape(-1, size) for part in np.split(draws, 2, axis=1)]
    found = []
    for fit, held in (parts, parts[::-1]):
        layer = fit_stretch(np.arange(size), fit.T, density.value_and_gradient(fit)[1].T)
        proposal = Proposal(size, (layer,), "dense")
        pair = Pair.of(density, proposal, held.reshape(chains, -1, size))
        found.append(pair.with_proposal_draws(4000, rng).solved.log_value)
    return float(np.mean(found))


def sequential_monte_carlo(model):
    """The mean of the estimates of `pm.sample_smc`'s four chains, with its defaults."""
    idata = pm.sample_smc(
        model=model,
        chains=4,
        cores=1,
        random_seed=1,
        progressbar=False,
        compute_convergence_checks=False,
    )
    stages = idata["sample_stats"]["log_marginal_likelihood"].values
    by_chain = [np.nansum(np.hstack(list(chain)).astype(float)) for chain in stages.reshape(4, -1)]
    return float(logsumexp(by_chain) - np.log(4))
