"""Every random number generator of the package.

Users make draws and data from the seed that they also pass as `random_seed`, or from seed 0. Noise
that repeated those numbers would not be independent of them. So each of our streams is a child of
the seed, under a key that ``SeedSequence.spawn`` and a list of seeds do not reach.
"""

from zlib import crc32

import numpy as np

PACKAGE_KEY = int.from_bytes(b"pmdecide")


def stream(seed: int | np.integer, purpose: str, *keys: int | str) -> np.random.Generator:
    """The same numbers for the same arguments, and independent numbers for any others.

    The purpose keeps two calls apart when one's draws are passed on to the other with one seed.
    """
    path = [crc32(key.encode()) if isinstance(key, str) else key for key in (purpose, *keys)]
    return np.random.default_rng(np.random.SeedSequence(int(seed), spawn_key=(PACKAGE_KEY, *path)))


def fixed_stream() -> np.random.Generator:
    """For probes and jitter, which are the same in every call."""
    return stream(0, "fixed")
