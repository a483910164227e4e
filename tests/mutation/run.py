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
from dataclasses import asdict
from pathlib import Path

from tests.mutation import trial
from tests.mutation.areas import AREAS
from tests.mutation.measuring import MEASURED
from tests.mutation.mutants import Mutant, sample

ROOT = Path(__file__).parents[2]
REQUIRED_PERCENT = 85
_RESULTS = Path("mutants.json")


class Suite:
    """The tests that pass on the unchanged copy."""

    def __init__(self, budget: float) -> None:
        measured = json.loads(MEASURED.read_text())
        self._seconds, self._lines, self._budget = measured["seconds"], measured["lines"], budget

    def judge(self, mutant: Mutant) -> None:
        """A test kills a mutant only if it passes without it, after the same tests of its file."""
        path, tests = Path(mutant.path), self._covering(mutant)
        chosen, original = self._within_budget(tests), path.read_text()
        try:
            path.write_text(mutant.source)
            mutant.outcome, last = trial.first_failure(chosen)
        finally:
            path.write_text(original)
        if mutant.outcome == "survived":
            mutant.detail = f"{len(chosen)} of {len(tests)} covering tests were run"
            return
        mutant.detail = last
        of_file = [test for test in chosen if _file(test) == _file(last)]
        control = of_file[: of_file.index(last) + 1 if last in of_file else 1]
        outcome, unsteady = trial.first_failure({test: chosen[test] for test in control})
        if outcome != "survived":
            print(f"Left out, since it fails with no mutant: {unsteady}")
            self._seconds = {test: one for test, one in self._seconds.items() if unsteady not in (test, _file(test))}
            self.judge(mutant)

    def _covering(self, mutant: Mutant) -> list[str]:
        """The quickest first, file by file. The area's own files lead, since they kill most of its mutants."""
        lines = self._lines.get(mutant.path, {})
        tests = {test for line in mutant.lines for test in lines.get(str(line), ())}
        if "" in tests:  # the line runs at import, so its effect may show wherever the module is used
            tests.update(*lines.values())
        files = defaultdict(list)
        for test in sorted(tests & self._seconds.keys(), key=lambda test: (self._seconds[test], test)):
            files[_file(test)].append(test)
        order = sorted(files, key=lambda file: (f"/{mutant.area}/" not in file, sum(map(self._cost, files[file]))))
        return [test for file in order for test in files[file]]

    def _within_budget(self, tests: list[str]) -> trial.Seconds:
        kept, left = set(), self._budget
        for test in sorted(tests, key=self._cost):
            if (left := left - self._cost(test)) < 0 and kept:
                break
            kept.add(test)
        return {test: self._seconds[test] for test in tests if test in kept}

    def _cost(self, test: str) -> float:
        return self._seconds[test][0]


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
    sys.path[:] = [str(folder), *(path for path in sys.path if Path(path) != ROOT)]
    os.environ["PYTHONPATH"] = str(folder)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # a mutant's bytecode could be taken for the next one's
    sys.dont_write_bytecode = True
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]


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
    parser.add_argument("--budget", type=float, default=30, help="seconds of tests after which a mutant has survived")
    parser.add_argument("--again", type=Path, metavar="FOLDER", help="try only the survivors of the run in this folder")
    parser.add_argument("tests", nargs="*", help="test files, by default those of `make test`")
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
            _RESULTS.write_text(json.dumps([*map(asdict, mutants)]))
            print(f"{number:4} {mutant.path}:{mutant.lines[0]} {mutant.outcome}: {mutant.detail[:100]}", flush=True)
    return not report(mutants)


if __name__ == "__main__":
    sys.exit(main())
