"""The optimal bridge between two samples (Bennett 1976; Meng and Wong 1996)."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit, logsumexp

from pmdecide.numerics.means import effective_size, mean_error
from pmdecide.numerics.target import Array


@dataclass(frozen=True)
class Bridge:
    """The log of the target's integral, from log p - log q at draws of each.

    Attributes
    ----------
    posterior_variance, proposal_variance
        What each sample adds to the variance of `log_value`.
    overlap
        1 for identical distributions and 0 for disjoint ones.
    effective_overlap
        About how many draws lie where both samples have some. The error formula can't exceed
        about 1 however wrong the estimate is, so it is this that says whether to believe it.
    balance
        The log ratio at which a draw is as likely to come from either sample.
    """

    log_value: float
    posterior_variance: float
    proposal_variance: float
    overlap: float
    effective_overlap: float
    balance: float

    @property
    def mcse(self) -> float:
        return float(np.sqrt(self.posterior_variance + self.proposal_variance))


def bridge(at_posterior: Array, at_proposal: Array) -> Bridge:
    """Solve the bridge equation.

    `at_posterior` is shaped (chain, draw) and may be autocorrelated. `at_proposal` holds
    independent draws, with -inf for those outside the target's support.
    """
    at_posterior, at_proposal = (
        np.clip(at_posterior, -1e30, 1e30),
        np.clip(at_proposal, -1e30, 1e30),
    )
    worth = float(effective_size(expit(np.median(at_posterior) - at_posterior)))
    worth = min(worth, at_posterior.size)

    def excess(balance: float) -> float:
        from_proposal = logsumexp(log_expit(at_proposal - balance))
        from_posterior = logsumexp(log_expit(balance - at_posterior))
        return float(from_proposal - from_posterior - np.log(worth / at_posterior.size))

    middle, reach = float(np.median(at_posterior)), 4.0
    while excess(middle - reach) < 0 or excess(middle + reach) > 0:
        reach *= 8
    balance = brentq(excess, middle - reach, middle + reach, xtol=1e-9, maxiter=500)
    log_value = balance + np.log(worth / at_proposal.size)
    posterior, proposal = expit(balance - at_posterior), expit(at_proposal - balance)
    if min(posterior.mean(), proposal.mean()) < 1e-100:
        return Bridge(log_value, np.inf, np.inf, 0.0, 0.0, balance)
    # Each sample may have missed a region that holds a draw or two, however well the rest agrees.
    posterior_variance = (mean_error(posterior) / posterior.mean()) ** 2 + posterior.size**-2
    proposal_variance = proposal.var() / proposal.size / proposal.mean() ** 2 + proposal.size**-2
    return Bridge(
        log_value=float(log_value),
        posterior_variance=float(posterior_variance),
        proposal_variance=float(proposal_variance),
        overlap=min(1.0, 2 * float(expit(log_value - at_posterior).mean())),
        effective_overlap=float(proposal.sum()),
        balance=balance,
    )
