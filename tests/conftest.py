from pathlib import Path

import pandas as pd
import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_csv():
    """Read a reference data set that the project may not redistribute, or skip the test."""

    def read(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"{name} is not distributed with pmdecide; put it in ../shared/data")
        return pd.read_csv(SHARED_DATA / name)

    return read
