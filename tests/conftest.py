import logging
import os
from pathlib import Path

import pytest

from benchmarks import postgres
from benchmarks.stores import KINDS, Store

from .servers import unavailable

POSTGRES_VARIABLE = "COMPACTING_SAVER_POSTGRES"


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="a folder of recorded threads (*.jsonl) to replay as well")
    parser.addoption("--seeds", type=int, default=60, help="how many random histories the property test runs")


@pytest.fixture(scope="session")
def postgres_url():
    if url := os.environ.get(POSTGRES_VARIABLE):
        yield url
    elif postgres.binaries():
        with postgres.server() as url:
            yield url
    else:
        unavailable(f"POSTGRES IS NOT TESTED: install its server, or set {POSTGRES_VARIABLE} to a URL")


@pytest.fixture
def open_store(request):
    def open_store(name):
        kind, _, mode = name.partition("-")
        store = Store(kind, mode == "async", request.getfixturevalue("postgres_url") if kind == "postgres" else None)
        request.addfinalizer(store.close)
        return store

    return open_store


@pytest.fixture(params=[f"{kind}-{mode}" for kind in KINDS for mode in ("sync", "async")])
def store(request, open_store):
    """Each of the three stores, through each interface."""
    return open_store(request.param)


@pytest.fixture(params=["memory-sync", "memory-async"])
def memory(request, open_store):
    """Both interfaces, where the store makes no difference."""
    return open_store(request.param)


@pytest.fixture(params=["async", "sync", "exit"])
def durability(request):
    return request.param


@pytest.fixture
def warned(caplog):
    """The library's warnings so far."""
    return lambda: [
        r.getMessage() for r in caplog.records if r.name == "compacting_saver" and r.levelno >= logging.WARNING
    ]
