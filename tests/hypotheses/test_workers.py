"""Every job that takes an executor gives the same result on any workers, even if one is killed."""

import os
import signal
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from multiprocessing import get_context

import pytest
import xarray as xr

import pmdecide as dec
from pmdecide.draws import posterior
from tests.hypotheses import common
from tests.hypotheses.test_spike_slab import regression, select
from tests.rules.test_executors import local_cluster

slow = pytest.mark.slow


def selected(count, executor):
    names = [f"beta[x{i}]" for i in range(count)]
    result = select(regression(10, 10.0)[1], names, executor=executor)
    return xr.merge([result.summary().to_xarray(), posterior(result.idata)])


def curve(executor):
    test, scales = common.factor(common.schools(), {"tau": 0}), {"scale": [0.1, 3, 100]}
    found = dec.prior_sensitivity(test, scales, bound=False, executor=executor, **common.QUIET)
    return found.curve


def bound(executor):
    model, draws = common.sleep()
    options = {"model": model, "executor": executor, **common.QUIET}
    return dec.bayes_factor_bound(draws, {"delta": 0}, **options).datasets()["bound"]


JOBS = {
    "one by one": lambda executor: selected(2, executor),
    "enumeration": lambda executor: selected(6, executor),
    "sensitivity": curve,
    "bound": bound,
}


@cache
def alone(name):
    return JOBS[name](None)


def run_or_die(marker, caller, function, *arguments):
    if os.getpid() != caller and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*arguments)


class Fatal(Executor):
    """The first worker to start a job is killed."""

    def __init__(self, executor, marker):
        self._executor, self._marker = executor, marker

    def submit(self, function, *arguments):
        return self._executor.submit(run_or_die, self._marker, os.getpid(), function, *arguments)


@contextmanager
def dask(count, **options):
    with local_cluster(n_workers=count, **options) as cluster, cluster.get_client() as client:
        yield client.get_executor()


def processes(count):
    return ProcessPoolExecutor(count, get_context("spawn"))


def test_threads():
    with ThreadPoolExecutor(3) as executor:
        xr.testing.assert_identical(bound(executor), alone("bound"))


def test_dask_in_this_process():
    with dask(2, processes=False) as executor:
        xr.testing.assert_identical(bound(executor), alone("bound"))


@slow
@pytest.mark.parametrize(("workers", "count"), [(processes, 1), (processes, 3), (dask, 2)])
def test_any_workers(workers, count):
    with workers(count) as executor:
        for name, job in JOBS.items():
            xr.testing.assert_identical(job(executor), alone(name))


@slow
@pytest.mark.parametrize("workers", [processes, dask])
def test_a_killed_worker_loses_nothing(workers, tmp_path):
    for name in ("enumeration", "sensitivity"):
        with workers(2) as executor:
            found = JOBS[name](Fatal(executor, tmp_path / name))
        assert (tmp_path / name).exists()
        xr.testing.assert_identical(found, alone(name))
