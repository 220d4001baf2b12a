"""The sparse Cholesky factor and its derivatives, against dense twins."""

import numpy as np
import pytest
from scipy import sparse

from pmdecide.inference import elimination
from pmdecide.inference.elimination import Elimination


def precision(factors, rng):
    """Of a regression on these factors, with the variable that each value belongs to."""
    rows = np.arange(len(factors[0]))
    parts = [sparse.csr_array((rng.normal(size=len(rows)), (rows, f))) for f in factors]
    design = sparse.hstack(parts)
    blocks = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
    return design.T @ design + sparse.eye_array(len(blocks)), blocks


def factors_of(kind, rng):
    level = rng.integers(200, size=600)
    return {
        "independent": [level],
        "slopes": [level, level, level],
        "nested": [level, level // 3, level // 12],
        "nested, with fixed effects": [level, level // 3, 0 * level, 0 * level],
        "sparsely crossed": [level, rng.integers(150, size=600)],
        "crossed slopes": [level, level, rng.integers(100, size=600)],
        "dense": [level % 8, rng.integers(8, size=600)],
    }[kind]


@pytest.mark.parametrize(
    ("kind", "most_in_corner"),
    [
        ("independent", 0),
        ("slopes", 0),
        ("nested", 0),
        ("nested, with fixed effects", 2),
        ("sparsely crossed", 150),
        ("crossed slopes", 100),
        ("dense", 16),
    ],
)
def test_the_factor_and_its_slopes_are_the_dense_ones(kind, most_in_corner):
    rng = np.random.default_rng(0)
    matrix, blocks = precision(factors_of(kind, rng), rng)
    lower, identity = sparse.tril(matrix, format="coo"), np.eye(len(blocks))
    plan = Elimination(lower.row, lower.col, blocks)
    factor, inverse = plan.factor(lower.data), np.linalg.inv(matrix.toarray())
    assert plan.corner <= most_in_corner
    assert factor.regular

    root = factor.spread(identity)
    np.testing.assert_allclose(root @ root.T, inverse, atol=1e-12)
    np.testing.assert_allclose(factor.pulled(identity), root.T, atol=1e-12)
    np.testing.assert_allclose(factor.whitened(root), identity, atol=1e-12)
    np.testing.assert_allclose(factor.diagonal, np.diag(root))
    np.testing.assert_allclose(factor.conditional_scale, matrix.diagonal() ** -0.5)

    selected = inverse[lower.row, lower.col] * np.where(lower.row == lower.col, 0.5, 1)
    np.testing.assert_allclose(factor.volume_slopes, -selected, atol=1e-12)
    (normals, gradients), move = rng.normal(size=(2, len(blocks), 3)), rng.normal(size=lower.nnz)
    ahead, behind = (plan.factor(lower.data + h * move).spread(normals) for h in (1e-6, -1e-6))
    rise = (gradients * (ahead - behind)).sum() / 2e-6
    assert factor.spread_slopes(normals, gradients) @ move == pytest.approx(rise, abs=1e-6)


@pytest.mark.parametrize("place", [0, -1])
def test_negative_curvature_still_gives_a_step_uphill(place):
    rng = np.random.default_rng(0)
    matrix, blocks = precision(factors_of("sparsely crossed", rng), rng)
    matrix = matrix.toarray()
    matrix[place, place] *= -1
    lower = sparse.coo_array(np.tril(matrix))
    factor = Elimination(lower.row, lower.col, blocks).factor(lower.data)
    gradient = rng.normal(size=(len(blocks), 1))
    assert not factor.regular
    assert (gradient * factor.spread(factor.pulled(gradient))).sum() > 0


def test_a_corner_that_is_too_large_is_declined(monkeypatch):
    monkeypatch.setattr(elimination, "MAX_CORNER", 10)
    assert Elimination.if_it_fits(*np.tril_indices(11), np.zeros(11, int)) is None
