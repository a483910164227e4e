"""Plants a seeded sample of faults in a copy of the tree, one at a time, and counts those that the tests notice."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import asdict
from pathlib import Path

from tests.mutation import trial
from tests.mutation.areas import AREAS
from tests.mutation.measuring import MEASURED
from tests.mutation.mutants import Mutant, sample

ROOT = Path(__file__).parents[2]
REQUIRED_PERCENT = 85
_FILE_SECONDS = 0.3  # to load a test file and start its fixtures
_FIRST_ROUND_SECONDS = 5
_UNCOVERING_WEIGHT = 4  # A test that did not run the line gets a smaller share of the time.
_RESULTS = Path("mutants.json")


class Suite:
    """The tests that pass on the unchanged copy."""

    def __init__(self, budget: float) -> None:
        measured = json.loads(MEASURED.read_text())
        self._seconds, self._lines, self._budget = measured["seconds"], measured["lines"], budget
        self._names = [*self._seconds]

    def judge(self, mutant: Mutant) -> None:
        path, tests_run = Path(mutant.path), 0
        original = path.read_text()
        try:
            path.write_text(mutant.source)
            for tests in self._rounds(mutant):
                mutant.outcome, mutant.detail = trial.first_failure(tests)
                if mutant.outcome != "survived":
                    return
                tests_run += len(tests)
        finally:
            path.write_text(original)
        mutant.detail = f"{tests_run} tests were run, and {len(self._covering(mutant))} cover the line"

    def confirm(self, mutants: list[Mutant]) -> None:
        """A test that also fails with no mutant has killed none. It is left out, and its mutants are tried again."""
        while True:
            killers = sorted({mutant.detail for mutant in mutants} & self._seconds.keys())
            outcome, unsteady = trial.first_failure({test: self._seconds[test] for test in killers})
            if outcome == "survived":
                return
            print(f"Left out, since it fails with no mutant: {unsteady}")
            del self._seconds[unsteady]
            for mutant in mutants:
                if mutant.detail == unsteady:
                    self.judge(mutant)

    def _covering(self, mutant: Mutant) -> set[str]:
        lines = self._lines.get(mutant.path, {})
        numbers = {number for line in mutant.lines for number in lines.get(str(line), ())}
        if -1 in numbers:  # The line runs at import, so its effect may show wherever the module is used.
            numbers.update(*lines.values())
        return {self._names[number] for number in numbers - {-1}} & self._seconds.keys()

    def _rounds(self, mutant: Mutant) -> Iterator[trial.Seconds]:
        """The tests to run: first a few that kill most mutants, and then as many others as the budget allows.

        The area's own tests count even if they did not run the line, since they may use a cached result of that line.
        """
        covering = self._covering(mutant)
        own = {test for test in self._seconds if f"/{mutant.area}/" in test}
        first = self._within(_FIRST_ROUND_SECONDS, covering & own)
        yield first
        yield self._within(self._budget, (covering | own) - first.keys(), preferred=covering)

    def _within(self, seconds: float, tests: set[str], preferred: Container[str] = ()) -> trial.Seconds:
        """Gives each test function an equal share of the time, which it spends on its quickest cases."""
        spent, rank = Counter[str](), {}
        for test in sorted(tests, key=lambda test: (self._cost(test), test)):
            spent[function := test.partition("[")[0]] += self._cost(test)
            rank[test] = spent[function] * (1 if test in preferred else _UNCOVERING_WEIGHT)
        files = defaultdict(list)
        for test in sorted(rank, key=rank.get):
            seconds -= self._cost(test) + _FILE_SECONDS * (_file(test) not in files)
            if seconds < 0 and files:
                break
            files[_file(test)].append(test)
        quickest_first = sorted(files.values(), key=lambda tests: sum(map(self._cost, tests)))
        return {test: self._seconds[test] for tests in quickest_first for test in tests}

    def _cost(self, test: str) -> float:
        return self._seconds[test][1]


def _file(test: str) -> str:
    return test.partition("::")[0]


def _copy(names: list[str], folder: Path) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *names]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def _enter(folder: Path) -> None:
    """Makes this process and its children import the project from the copy."""
    os.chdir(folder)
    roots = [str(folder), str(folder / "proxy")]
    sys.path[:] = [*roots, *(path for path in sys.path if Path(path) not in (ROOT, ROOT / "proxy"))]
    os.environ["PYTHONPATH"] = os.pathsep.join(roots)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # a mutant's bytecode could be taken for the next one's
    sys.dont_write_bytecode = True
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]


def _save(mutants: list[Mutant]) -> None:
    _RESULTS.write_text(json.dumps([*map(asdict, mutants)]))


def report(mutants: list[Mutant]) -> bool:
    """Whether enough were killed."""
    listed = tomllib.loads(Path(__file__).with_name("equivalents.toml").read_text())["equivalent"]
    equivalents = {(one["path"], one["change"].strip()) for one in listed}
    counts = defaultdict(Counter)
    for mutant in mutants:
        outcome = mutant.outcome
        if outcome == "survived" and (mutant.path, mutant.change) in equivalents:
            outcome = "equivalent"
        elif outcome == "survived":
            print(f"\n{mutant.path}:{mutant.lines[0]} survived; {mutant.detail}\n{mutant.change}")
        counts[mutant.area][outcome] += 1
    counts["all"] = total = sum(counts.values(), Counter())
    columns = "killed", "timeout", "survived", "equivalent"
    print(f"\n{'':12}", *(f"{name:>10}" for name in columns))
    for area in (*AREAS, "all"):
        print(f"{area:12}", *(f"{counts[area][name]:10}" for name in columns))
    noticed, judged = total["killed"] + total["timeout"], total.total() - total["equivalent"]
    print(f"\nThe tests notice {noticed} of {judged} mutants, {noticed / judged:.1%}; {REQUIRED_PERCENT}% is required.")
    return 100 * noticed >= REQUIRED_PERCENT * judged


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=160, help="mutants in the sample")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=60, help="seconds of tests after which a mutant has survived")
    parser.add_argument("--again", type=Path, metavar="FOLDER", help="try only the survivors of the run in this folder")
    parser.add_argument("tests", nargs="*", help="test files, by default those of `make test` and of Valkey")
    options = parser.parse_args()
    folder = options.again.resolve() if options.again else Path(tempfile.mkdtemp(prefix="mutation-"))
    if options.again and not (folder / _RESULTS).is_file():
        parser.error(f"{folder} is not the folder of an earlier run")
    print(f"The copy and the results are in {folder}.", flush=True)
    _copy(options.tests or ["tests"] if options.again else [], folder)
    subprocess.run([sys.executable, "-m", "compileall", "-q", "--invalidation-mode=checked-hash", folder], check=True)
    _enter(folder)
    subprocess.run([sys.executable, "-m", "tests.mutation.measuring", *options.tests], check=True)
    if options.again:
        mutants = [Mutant(**fields) for fields in json.loads(_RESULTS.read_text())]
    else:
        mutants = [*sample(options.count, options.seed)]
    suite = Suite(options.budget)
    trial.preload()
    for number, mutant in enumerate(mutants, 1):
        if mutant.outcome == "survived":
            suite.judge(mutant)
            _save(mutants)
            print(f"{number:4} {mutant.path}:{mutant.lines[0]} {mutant.outcome}: {mutant.detail[:100]}", flush=True)
    suite.confirm(mutants)
    _save(mutants)
    return not report(mutants)


if __name__ == "__main__":
    sys.exit(main())
