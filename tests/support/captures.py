"""Capture files for the tests of the report."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.proxy import WEATHER, call, eventually, serving
from tests.support.turns import RUNNER
from toolcall_proxy.captures import cases
from toolcall_proxy.cli.main import main
from toolcall_proxy.formats.catalogue import Catalogue

CATALOGUE = Catalogue()
HOSTILE = '</pre></script><script>window.ran = 1</script><img src=x onerror="window.ran = 1">"\'{{ 7 * 7 }}'


class LongCall(NamedTuple):
    """A call of 2,000 lines, which has the text `wrong` after its line 1,000."""

    key: str
    wrong: str

    def text(self):
        lines = [f"line {number} of the file" for number in range(1, 2001)]
        if self.key == "rows":
            rows = [*map(json.dumps, lines)]
            value = "[" + ",\n".join([*rows[:1000], self.wrong, *rows[1000:]]) + "]"
        else:
            value = '"' + "\\n".join(lines[:1000]) + self.wrong + "\\n".join(lines[1000:]) + '"'
        return f'<tool_call>\n{{"name": "save", "arguments": {{"{self.key}": {value}}}}}\n</tool_call>'


LONG_CALLS = {
    "raw_control_character": LongCall("text", "\t"),
    "unknown_escape": LongCall("text", "\\q"),
    "malformed_call": LongCall("rows", "?"),
    "invalid_arguments": LongCall("rows", "12345"),
}


def serve_long_call(backend, folder, cause):
    """Fill the folder with the capture of one of the long calls."""
    properties = {"text": {"type": "string"}, "rows": {"type": "array", "items": {"type": "string"}}}
    function = {"name": "save", "parameters": {"type": "object", "properties": properties}}
    backend.say(LONG_CALLS[cause].text().splitlines(keepends=True), "?")
    with serving(backend, capture_dir=str(folder)) as proxy:
        proxy.post(tools=[{"type": "function", "function": function}])
        eventually(lambda: [*folder.glob("*.json")])
    return folder


def write(folder, name, **fields):
    """A capture of version 2, of a valid call unless the fields say otherwise."""
    sent = {"calls": [{"name": "weather", "arguments": '{"city": "Oslo"}'}], "finish": "tool_calls"}
    capture = {"capture": "toolcall-proxy", "version": 2, "time": "2026-03-01T12:00:00Z", "model": "small"}
    capture |= {"format": "hermes", "tools": {"weather": WEATHER}, "raw": call(), "tokens": 20, "sent": sent}
    (file := folder / f"{name}.json").write_text(json.dumps(capture | fields))
    return file


def rewind(**fields):
    """A rewind that corrects the city of `call(7)`."""
    keep = call(7).index("7")
    defaults = {"cause": "invalid_arguments", "tool": "weather", "argument": ["city"], "outcome": "helped", "tokens": 3}
    return defaults | {"keep": keep, "written": '"Oslo"', "resume": keep + 1, "applied": True} | fields


def write_fixed(folder, name, **fields):
    return write(folder, name, **{"raw": call(7), "rewinds": [rewind()]} | fields)


def write_hostile(folder):
    """Markup stands in every field that a model or a client can fill, and in the file's name."""
    failed = rewind(tool=HOSTILE, argument=[HOSTILE], written=HOSTILE, note=HOSTILE, error=HOSTILE, applied=False)
    sent = {"reasoning": HOSTILE, "content": HOSTILE, "calls": [{"name": HOSTILE, "arguments": HOSTILE}]}
    sent["error"] = {"code": HOSTILE, "message": HOSTILE}
    faults = [{"kind": HOSTILE, "tool": HOSTILE, "message": HOSTILE, "span": [3, 30]}]
    name = HOSTILE.replace("/", "")
    (folder / f"damaged {name}.json").write_text(json.dumps({"capture": "toolcall-proxy", "version": HOSTILE}))
    return write(folder, name, model=HOSTILE, raw=HOSTILE, rewinds=[failed], slips=faults, sent=sent)


def load(file):
    return RUNNER.run(cases.load(file, CATALOGUE))


def report(folder, *flags):
    arguments = ["report", str(folder), "--output", str(folder / "report.html"), *map(str, flags)]
    with ThreadPoolExecutor() as pool:  # The command starts an event loop, and Playwright has one in this thread.
        assert pool.submit(main, arguments).result() == 0
    return folder / "report.html"
