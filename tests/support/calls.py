"""The tools and calls that the tests of retries share."""

import pytest

from tests.support.parsing import CATALOGUE, FORMATS
from tests.support.schemas import record
from tests.support.turns import play
from toolcall_proxy.formats.writing import write_calls

TEXT = {"type": "string"}
MODE = {"type": "string", "enum": ["new", "add"]}
EDIT = record(text=TEXT, mode=MODE)
SAVE = record(
    ["path", "mode"],
    path=TEXT | {"maxLength": 20},
    mode=MODE,
    body=TEXT,
    lines={"type": "integer", "maximum": 500},
    edits={"type": "array", "items": EDIT},
)
SCHEMAS = {"save": SAVE, "show": record(path=TEXT), "remove": record(path=TEXT), "clock": record()}
TOOLS = [{"function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
SHOW, REMOVE = ("show", {"path": "c.txt"}), ("remove", {"path": "d.txt"})


def save(**changes):
    """Return a valid call with these changes. A value of None removes the argument."""
    arguments = {"path": "a.txt", "mode": "new", "body": "Hello there"} | changes
    return "save", {key: value for key, value in arguments.items() if value is not None}


def written(*calls, parser="qwen3_xml"):
    return write_calls(CATALOGUE.find(parser), calls)


def ask(*answers, **options):
    return play(*answers, **{"tools": TOOLS} | options)


def parsers_with(*bodies):
    return pytest.mark.parametrize("parser", [one.name for one in FORMATS if not bodies or one.call[0].body in bodies])


every_parser = parsers_with()
