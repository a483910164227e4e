"""One run of the unchanged tests, which records the lines that each covers and the time that it takes."""

import json
import sys
import time
from pathlib import Path

import coverage
import pytest

from tests.mutation.areas import AREAS

MEASURED = Path("measured.json")


class Recorder:
    def __init__(self, tracer: coverage.Coverage) -> None:
        self._tracer, self._failed = tracer, False
        self.passed: dict[str, tuple[float, float]] = {}  # processor and wall seconds

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item):
        self._tracer.switch_context(item.nodeid)
        self._failed, processor, wall = False, time.process_time(), time.monotonic()
        result = yield
        if not self._failed:
            self.passed[item.nodeid] = time.process_time() - processor, time.monotonic() - wall
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed |= not report.passed


def main(files: list[str]) -> None:
    include = [pattern for patterns, _ in AREAS.values() for pattern in patterns]
    tracer = coverage.Coverage(data_file=None, include=include, config_file=False)
    recorder = Recorder(tracer)
    with tracer.collect():
        # In one run, pytest would take Valkey's tests for a part of `tests`, and then leave out their folder.
        for paths in [files] if files else [[], ["tests/live/test_valkey.py"]]:
            pytest.main(["-q", "--tb=line", "-m", "not slow", *paths], plugins=[recorder])
    data = tracer.get_data()
    # Tests are named by their number, since millions of names would fill the file. -1 stands for an import.
    numbers, lines = {test: number for number, test in enumerate(recorder.passed)} | {"": -1}, {}
    for path in data.measured_files():
        lines[str(Path(path).relative_to(Path.cwd()))] = {
            line: [numbers[test] for test in tests if test in numbers]
            for line, tests in data.contexts_by_lineno(path).items()
        }
    MEASURED.write_text(json.dumps({"seconds": recorder.passed, "lines": lines}))


if __name__ == "__main__":
    main(sys.argv[1:])
