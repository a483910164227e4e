"""Capture files for the tests of the report."""

import json

from tests.support.proxy import WEATHER, call
from toolcall_proxy.cli.main import main

HOSTILE = '</pre></script><script>window.ran = 1</script><img src=x onerror="window.ran = 1">"\'{{ 7 * 7 }}'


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


def report(folder, *flags):
    assert main(["report", str(folder), "--output", str(folder / "report.html"), *map(str, flags)]) == 0
    return folder / "report.html"
