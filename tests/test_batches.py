import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from pmdecide.batches import Workers, map_jobs
from pmdecide.errors import InputError


def square_that_kills_one_worker(marker):
    caller = os.getpid()

    def square(item):
        if item == 3 and os.getpid() != caller and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return item**2

    return square


def test_a_process_pool_runs_lambdas_in_order_and_survives_a_killed_worker(tmp_path):
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert os.getpid() not in set(map_jobs(lambda _: os.getpid(), range(4), pool))
        job = square_that_kills_one_worker(tmp_path / "killed")
        assert list(map_jobs(job, range(9), pool)) == [i**2 for i in range(9)]
        assert (tmp_path / "killed").exists()
        assert list(map_jobs(job, range(3), pool)) == [0, 1, 4]


def test_threads_work_on_copies():
    seen = []
    with ThreadPoolExecutor(2) as pool:
        assert list(map_jobs(lambda i: seen.append(i) or seen[-1], range(5), pool)) == [*range(5)]
    assert seen == []


def test_a_worker_unpacks_resident_objects_once_and_returns_them_by_reference():
    def job(item):
        item["cache"].append(None)
        return len(item["cache"]), item["cache"]

    cache = []
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        workers = Workers(pool, [cache])
        found = [each for _ in range(2) for each in workers.map(job, [{"cache": cache}] * 2)]
        assert [count for count, _ in found] == [1, 2, 3, 4]
        assert all(returned is cache for _, returned in found)
        assert next(Workers(pool, [cache]).map(job, [{"cache": cache}]))[0] == 1
    assert cache == []


def test_an_error_is_raised_and_cancels_the_jobs_that_wait(tmp_path):
    def job(item):
        if item == 0:
            raise InputError("bad item")
        (tmp_path / str(item)).touch()
        threading.Event().wait(0.05)

    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="bad item"):
        list(map_jobs(job, range(200), pool))
    assert len(list(tmp_path.iterdir())) < 199


def test_what_cannot_travel_is_refused():
    lock = threading.Lock()
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="cannot be sent"):
        list(map_jobs(lambda _: lock, [1], pool))
    with pytest.raises(InputError, match="not a int"):
        list(map_jobs(abs, [1], 4))
