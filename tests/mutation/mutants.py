"""A seeded sample of mutmut's mutants, each as a plain edit of one source file.

mutmut's own runner is not used. It runs the whole suite twice before the first mutant, and chooses tests by function
where we choose them by line, which costs too much for a parser that most tests pass through.
"""

import difflib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mutmut.mutation.file_mutation import create_mutations

from tests.mutation.areas import AREAS


@dataclass
class Mutant:
    area: str
    path: str
    lines: list[int]  # of the code that is changed
    source: str  # the whole file, with the change
    change: str  # the lines that differ, by which equivalents.toml knows the mutant
    outcome: str = "survived"  # until it is "killed", or ends in a "timeout"
    detail: str = ""


def sample(count: int, seed: int) -> Iterator[Mutant]:
    """The current folder must be the copy, since mutmut reads its settings from a file there."""
    Path("setup.cfg").write_text("[mutmut]\nsource_paths=proxy\n")
    for area, (patterns, share) in AREAS.items():
        candidates = []
        for path in sorted(path for pattern in patterns for path in Path().glob(pattern)):
            module, mutations, *_ = create_mutations(str(path), path.read_text())
            candidates += ((path, module, one) for one in mutations if one.contained_by_top_level_function)
        print(f"{area} has {len(candidates):,} mutants.", flush=True)
        for path, module, mutation in random.Random(seed).sample(candidates, round(count * share)):
            source = module.deep_replace(mutation.original_node, mutation.mutated_node).code
            _, _, *diff = difflib.unified_diff(module.code.splitlines(), source.splitlines(), n=0)
            change = "\n".join(f"{line[0]} {line[1:].strip()}" for line in diff if line[0] in "+-")
            span = mutation.source_span
            yield Mutant(area, str(path), [*range(span.start_line, span.end_line + 1)], source, change)
