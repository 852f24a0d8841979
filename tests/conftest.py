import logging
import os
from pathlib import Path

import pytest

from benchmarks import postgres
from benchmarks.stores import KINDS, Store

from .servers import unavailable

POSTGRES_VARIABLE = "COMPACTING_SAVER_POSTGRES"


def pytest_configure(config):
    config.addinivalue_line("markers", "warns(*texts): the library may log warnings that hold these texts")


def pytest_addoption(parser):
    parser.addoption("--data", type=Path, help="a folder of recorded threads (*.jsonl) to replay as well")
    parser.addoption("--seeds", type=int, default=80, help="how many random histories the property test runs")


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


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.logged, self.seen = [], 0

    def emit(self, record):
        self.logged.append(record)

    def __call__(self):
        self.seen = len(self.logged)
        return [record.getMessage() for record in self.logged]


@pytest.fixture(autouse=True)
def warned(request):
    """The library's warnings so far. Its faults become warnings, so one that a test does not expect fails that test.

    A test expects those that it looks at through this fixture, and those that hold a text in its `warns` mark.
    """
    logger, handler = logging.getLogger("compacting_saver"), Warnings()
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)
    expected = [text for mark in request.node.iter_markers("warns") for text in mark.args]
    unexpected = [r for r in handler.logged[handler.seen :] if not any(text in r.getMessage() for text in expected)]
    assert not unexpected, logging.Formatter().format(unexpected[0])
