"""Running some tests in a forked process, which has the large libraries loaded but none of the project's code."""

import gc
import importlib
import multiprocessing
import os
import resource
import signal
import sys
from contextlib import suppress
from itertools import groupby
from multiprocessing.connection import Connection

import pytest

_LIBRARIES = "aiohttp anthropic fastapi httpx hypothesis.strategies jinja2 jsonschema openai redis uvicorn yaml"
_MEMORY_BYTES = 4 << 30  # a mutant may loop while it fills a list
_LOADING_SECONDS = 20

Seconds = dict[str, tuple[float, float]]  # for each test, the processor and wall seconds that it took unchanged


def preload() -> None:
    for name in _LIBRARIES.split():
        importlib.import_module(name)
    gc.freeze()  # otherwise each child's collections would walk, and so copy, all of this process


class _Plugin:
    """Runs only the chosen tests, in their order. A timer's signal ends the process if one takes far too long."""

    def __init__(self, tests: Seconds, pipe: Connection) -> None:
        self._tests, self._pipe = tests, pipe

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        found = {item.nodeid: item for item in items}
        items[:] = [found[test] for test in self._tests if test in found]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._pipe.send(nodeid)
        processor, wall = self._tests[nodeid]
        _set_timers(5 + 5 * processor, 30 + 3 * wall)


def _set_timers(processor: float, wall: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, processor)
    signal.setitimer(signal.ITIMER_REAL, wall)


def _child(tests: Seconds, pipe: Connection) -> None:
    os.setsid()
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    with open("trial.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    status = 0
    for file, _ in groupby(tests, lambda test: test.partition("::")[0]):
        pipe.send(file)
        _set_timers(_LOADING_SECONDS, 6 * _LOADING_SECONDS)
        options = ["-xq", "--tb=line", "--assert=plain", "-p", "no:cacheprovider", "--basetemp=pytest"]
        if status := pytest.main([*options, file], plugins=[_Plugin(tests, pipe)]):
            break
    sys.stdout.flush()
    os._exit(status)  # without waiting for threads that a failed test has left


def first_failure(tests: Seconds) -> tuple[str, str]:
    """The outcome, and the test or file at which the run stopped."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_child, args=(tests, writer))
    process.start()
    last = ""
    try:
        while process.is_alive() or reader.poll():
            if reader.poll(0.05):
                last = reader.recv()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the servers that its tests started
    return {0: "survived", -signal.SIGPROF: "timeout", -signal.SIGALRM: "timeout"}.get(process.exitcode, "killed"), last
