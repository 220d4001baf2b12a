from pathlib import Path

import pandas as pd
import pytest

pytest.register_assert_rewrite("tests.harness")

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_csv():
    """Read a reference data set that the project may not redistribute, or skip the test."""

    def read(name):
        if not (SHARED_DATA / name).exists():
            pytest.skip(f"{name} is not distributed with pmdecide; put it in ../shared/data")
        return pd.read_csv(SHARED_DATA / name)

    return read


@pytest.fixture(autouse=True)
def contradictions(monkeypatch):
    """PyTensor would hide a wrong kernel from every test, so having to correct one is a failure."""
    from pmdecide.model.graph import checking

    found, agrees = [], checking.agrees

    def recording(reference, point, results):
        if not (verdict := agrees(reference, point, results)):
            found.append((point, results))
        return verdict

    monkeypatch.setattr(checking, "agrees", recording)
    yield found
    assert not found


@pytest.fixture
def interpreter_only(monkeypatch):
    """Fail wherever PyTensor has to take over."""
    from pmdecide.model.graph import function

    for name in ("stacked", "compiled"):
        monkeypatch.setattr(function, name, lambda *_: pytest.fail("PyTensor took over"))
