"""The true values that the benchmarks rest on, each against something that did not produce it."""

import numpy as np
import pytest
from scipy import integrate, special, stats

from benchmarks.published import held_out, reference, tuning
from tests.harness import assert_near
from tests.models import multimodal


def test_quasi_monte_carlo_agrees_with_quadrature_on_the_sleep_study():
    assert_near(*tuning.sleepstudy().exact({}), -888.8276, cap=0.001, known_to=1e-4)


def test_an_atom_replaces_its_prior():
    priors = {"mean": stats.norm(0, 2), "sd": stats.halfnorm()}
    found = reference.integrate(
        lambda mean, sd: stats.norm.logpdf(1.5, mean, sd)[:, 0], priors, {"sd": 0.5}
    )
    assert_near(*found, stats.norm.logpdf(1.5, 0, np.hypot(2, 0.5)), cap=0.001)


def test_the_rasch_shortcut_agrees_with_an_integral_for_each_person():
    answers, easiness = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0]]), np.array([0.7, 0.1, -1.0])

    def joint(ability, row):
        chances = stats.bernoulli.pmf(row, special.expit(easiness + ability))
        return chances.prod() * stats.norm.pdf(ability, 0, 1.3)

    slow = sum(np.log(integrate.quad(joint, -12, 12, args=(row,))[0]) for row in answers)
    assert reference.rasch(answers, easiness[None], np.array([[1.3]])) == pytest.approx(slow)


def test_every_family_holds_out_its_third_model():
    assert tuning.FAMILIES.keys() == held_out.FAMILIES.keys()
    for family, kept in held_out.FAMILIES.items():
        assert len(kept) == (len(kept) + len(tuning.FAMILIES[family])) // 3


def test_draws_of_one_mode_follow_a_normal_that_spans_few_cells():
    grid = multimodal.Grid(
        lambda x: np.logaddexp(multimodal.normal(x, -8, 1), multimodal.normal(x, 8, 2)),
        [(-20, 30, 70)],
        visited=lambda x: x < -2,
    )
    assert (grid.log_total, grid.log_visited) == pytest.approx((np.log(2), 0), abs=1e-6)
    draws = grid.draw(100_000, np.random.default_rng(0))[:, 0]
    assert stats.kstest(draws, stats.norm(-8).cdf).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("build", multimodal.MULTIMODAL)
def test_a_multimodal_evidence_does_not_depend_on_its_grid(build):
    case = build()
    for grid in [*case.parts, case.under_null]:
        if isinstance(grid, multimodal.Grid):
            wider = [
                [(1.1 * a - 0.1 * b, 1.1 * b - 0.1 * a, round(1.37 * n)) for a, b, n in box]
                for box in grid.boxes
            ]
            other = multimodal.Grid(grid.log_joint, *wider)
            assert other.log_total == pytest.approx(grid.log_total, abs=1e-4)
