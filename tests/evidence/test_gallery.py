"""All three jobs run with their defaults on ordinary models, and agree with each other."""

import numpy as np
import pytest

import pmdecide as dec
from tests.models import gallery

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
QUIET = {"random_seed": 1, "progressbar": False}


@pytest.mark.parametrize("name", gallery.NAMES)
def test_the_three_jobs(name):
    model, null, hyperparameters = gallery.case(name)
    # By default this one diverges until a chain is stuck, and `decide` rightly refuses that.
    options = {"target_accept": 0.98} if name == "hilbert_space_process" else {}
    idata, estimated = gallery.fit(model, **options), hyperparameters[0]

    decision = dec.decide(idata, dec.losses.absolute(estimated))
    middle = idata["posterior"][estimated].quantile([0.49, 0.51], ("chain", "draw")).to_numpy()
    assert np.all((middle[0] <= decision.action) & (decision.action <= middle[1]))

    evidence = dec.marginal_likelihood(idata, model=model, **QUIET)
    test = dec.bayes_factor(idata, null, model=model, **QUIET)
    fit = dec.empirical_bayes(hyperparameters, idata=idata, model=model, **QUIET)
    assert max(evidence.mcse, test.mcse) <= 0.01
    # A maximum is at least an average, and at least the value at the null.
    lower = evidence.log_marginal_likelihood
    if set(null) <= set(hyperparameters):
        lower = max(lower, lower - test.log_bf10)
    assert lower - 0.05 <= fit.log_marginal_likelihood <= lower + 25
