"""Questions from the Berkeley Function Calling Leaderboard (Apache 2.0), and a judge for the answers.

The data is read from the `bfcl-eval` wheel, which is only downloaded: installing it would bring in torch.
"""

import itertools
import json
import random
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from typing import Any

import jsonschema

from examples.local.downloads import CACHE
from toolcall_proxy.comparison.conversations import Call

Json = dict[str, Any]

VERSION = "2026.3.23"
CATEGORIES = ("simple_python", "multiple", "parallel", "parallel_multiple")
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_OPTIONAL = ""  # among a key's accepted values


@dataclass(frozen=True)
class Question:
    id: str
    messages: list[Json]
    functions: list[Json]
    accepted: list[Json]  # for each call, {name: {key: [each value that counts]}}

    def is_valid(self, calls: list[Call]) -> bool:
        """There is a call, and each names a tool and fits its schema."""
        schemas = {one["name"]: jsonschema.Draft202012Validator(one["parameters"]) for one in self.functions}
        return bool(calls) and all(name in schemas and schemas[name].is_valid(arguments) for name, arguments in calls)

    def is_right(self, calls: list[Call]) -> bool:
        """They are the wanted calls, in any order."""
        fitting = [
            [at for at, (name, arguments) in enumerate(calls) if name in one and _matches(arguments, one[name])]
            for one in self.accepted
        ]
        return len(calls) == len(fitting) and any(len({*picks}) == len(calls) for picks in itertools.product(*fitting))


def sample(size: int, seed: int) -> list[Question]:
    """From each category in turn, so that a larger sample begins with the smaller one."""
    with zipfile.ZipFile(_wheel()) as wheel:
        groups = [_category(wheel, name) for name in CATEGORIES]
    for group in groups:
        random.Random(seed).shuffle(group)
    return [*filter(None, itertools.chain(*itertools.zip_longest(*groups)))][:size]


def _wheel() -> str:
    if not (wheel := CACHE / f"bfcl_eval-{VERSION}-py3-none-any.whl").exists():
        download = ["download", "--quiet", "--no-deps", "--dest", CACHE, f"bfcl-eval=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    return str(wheel)


def _category(wheel: zipfile.ZipFile, name: str) -> list[Question]:
    rows, answers = (
        map(json.loads, wheel.read(f"bfcl_eval/data/{folder}BFCL_v4_{name}.json").splitlines())
        for folder in ("", "possible_answer/")
    )
    return [
        Question(
            row["id"],
            row["question"][0],
            [
                one | {"name": _undotted(one["name"]), "parameters": _schema(one["parameters"])}
                for one in row["function"]
            ],
            [{_undotted(name): keys for name, keys in one.items()} for one in answer["ground_truth"]],
        )
        for row, answer in zip(rows, answers, strict=True)
    ]


def _undotted(name: str) -> str:
    """OpenAI's API takes no dot in a name."""
    return name.replace(".", "_")


def _schema(schema: Json) -> Json:
    """The leaderboard names Python's types."""
    plain = dict(schema)
    if (kind := plain.get("type", "any")) == "any":
        plain.pop("type", None)
    else:
        plain["type"] = _JSON_TYPES.get(kind, kind)
    if "items" in plain:
        plain["items"] = _schema(plain["items"])
    if "properties" in plain:
        plain["properties"] = {key: _schema(one) for key, one in plain["properties"].items()}
    return plain


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= wanted.keys()
            and all(
                any(_matches(value[key], one) for one in accepted) if key in value else _OPTIONAL in accepted
                for key, accepted in wanted.items()
            )
        )
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(_matches, value, wanted))
    if isinstance(wanted, str):
        return isinstance(value, str) and _loosely(value) == _loosely(wanted)
    return value == wanted and isinstance(value, bool) == isinstance(wanted, bool)


def _loosely(text: str) -> str:
    """The leaderboard disregards case, spaces, some punctuation, and the kind of quote."""
    return re.sub(r"[-_ ,./*^]", "", text.lower()).replace('"', "'")
