"""How often the search finds a second mode, by its width and by the number of parameters.

python -m benchmarks.modes [--runs 20]

The prior is standard normal. The likelihood has two normal peaks of equal posterior mass, at random
draws of the prior that are at least 1.5 apart. The sampled one has a standard deviation of 0.1.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from pmdecide.inference.budget import Budget
from pmdecide.inference.flow.linear import Diagonal
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.modes import Mode, Search, Terrain

SAMPLED_WIDTH, LEAST_DISTANCE = 0.1, 1.5
WIDTHS, SIZES = (0.3, 0.1, 0.03, 0.01, 0.001), (1, 3, 10, 30)
# The work of one evaluation decides the number of climbers: the most, and the fewest.
CHEAP, COSTLY = 1, 10**6


@dataclass
class Peaks:
    """The posterior, as a mixture. A flat likelihood adds a component that is the prior."""

    centres: np.ndarray
    widths: np.ndarray
    log_masses: np.ndarray
    work: int
    names = ("x",)

    @property
    def blocks(self):
        return np.zeros(self.centres.shape[1], np.intp)

    def log_density(self, points):
        return self.value_and_gradient(points)[0]

    def value_and_gradient(self, points):
        scaled = (points[:, None] - self.centres) / self.widths[:, None]
        each = -(scaled**2).sum(axis=2) / 2 + self.log_masses
        each -= points.shape[1] * np.log(np.sqrt(2 * np.pi) * self.widths)
        pulls = softmax(each, axis=1) / self.widths
        return logsumexp(each, axis=1), -np.einsum("pk,pki->pi", pulls, scaled)


def is_found(size, width, is_flat, work, rng):
    centres = np.zeros((3, size))
    while np.linalg.norm(centres[0] - centres[1]) < LEAST_DISTANCE:
        centres[:2] = rng.standard_normal((2, size))
    log_masses = np.array([0, 0, np.log(1e-6) if is_flat else -np.inf])
    target = Peaks(centres, np.array([SAMPLED_WIDTH, width, 1]), log_masses, work)
    terrain = Terrain(target, lambda points, rng: rng.standard_normal(points.shape))
    search = Search(target, terrain, Budget(0.01), rng)
    layer = Diagonal(centres[0][:, None], np.full((size, 1), SAMPLED_WIDTH))
    proposal = Proposal(size, (layer,), "diagonal")
    search.modes.append(Mode.of(target, proposal.draw(rng, 512)[0], proposal, 0.0))
    search.run(np.empty((0, size)))
    return any(abs(mode.log_mass) < 1 for mode in search.modes[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=20, help="for each cell of the tables")
    runs, rng = parser.parse_args().runs, np.random.default_rng(0)
    for is_flat in (False, True):
        print(f"\nThe likelihood {'is flat between' if is_flat else 'slopes to'} the peaks.\n")
        print("| Width of the hidden mode |", " | ".join(f"d = {size}" for size in SIZES), "|")
        print("|---" * (1 + len(SIZES)) + "|")
        for width in WIDTHS:
            cells = []
            for size in SIZES:
                rates = [
                    np.mean([is_found(size, width, is_flat, work, rng) for _ in range(runs)])
                    for work in (CHEAP, COSTLY)
                ]
                cells.append("{:.0%} ({:.0%})".format(*rates))
            print(f"| {width:g} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
