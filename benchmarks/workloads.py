"""Model outputs as lists of deltas: a tag is one delta, and other text comes four characters at a time."""

import json
import re

FORMATS = ("qwen3_xml", "deepseek_v32", "hermes")
_PROPERTIES = {"text": "string", "count": "integer", "urgent": "boolean", "rows": "array"}
_SCHEMA = {"type": "object", "properties": {key: {"type": type} for key, type in _PROPERTIES.items()}}
TOOLS = [{"type": "function", "function": {"name": "store", "parameters": _SCHEMA}}]

_PROSE = "Ferry {0} leaves at dawn, and the pilot expects a calm crossing unless the wind turns north.\n\n"
SOURCE = (
    'def load_{0}(paths, limit=8):\n    """Read every file under the limit."""\n    seen = {{"files": [], "bytes": 0}}\n'
    '    for path in paths:\n        if len(seen["files"]) < limit:\n            seen["files"].append(path + "\\n")\n\n'
)
_HTML = '<li class="row"><a href="/item/{0}">Item <b>{0}</b></a><p>In stock</p></li>\n'


def repeated(pattern: str, size: int) -> str:
    count = size // len(pattern.format(0)) + 1
    return "".join(map(pattern.format, range(count)))[: size - 1] + "."


def cut(text: str) -> list[str]:
    return [text[at : at + 4] for at in range(0, len(text), 4)]


def call(format: str, arguments: dict) -> list[str]:
    if format == "hermes":
        return ["<tool_call>", *cut(f"\n{json.dumps({'name': 'store', 'arguments': arguments})}\n"), "</tool_call>"]
    qwen, deltas = format == "qwen3_xml", []
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        if qwen:
            deltas += f"<parameter={key}>", *cut(f"\n{text}\n"), "</parameter>", "\n"
        else:
            opener = f'<｜DSML｜parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
            deltas += opener, *cut(text), "</｜DSML｜parameter>", "\n"
    if qwen:
        return ["<tool_call>", "\n", "<function=store>", "\n", *deltas, "</function>", "\n", "</tool_call>"]
    opening = ["<｜DSML｜function_calls>", "\n", '<｜DSML｜invoke name="store">', "\n"]
    return [*opening, *deltas, "</｜DSML｜invoke>", "\n", "</｜DSML｜function_calls>"]


def usual(format: str) -> dict[str, tuple[list[str], dict | None]]:
    """Each workload's deltas, and the arguments that they hold."""
    rows = [{"id": at, "name": f"crate {at}", "weight": at / 4, "tags": ["dry", "top"]} for at in range(550)]
    calls = {
        "small call": {"text": "Las Palmas de Gran Canaria", "count": 3, "urgent": True},
        **{f"{size} kB source": {"text": repeated(SOURCE, size * 1000)} for size in (4, 40, 400)},
        "40 kB HTML": {"text": repeated(_HTML, 40_000)},
        "40 kB array": {"rows": rows},
    }
    return {"prose": (cut(repeated(_PROSE, 8000)), None)} | {
        name: (call(format, one), one) for name, one in calls.items()
    }


def hostile(format: str, count: int) -> dict[str, list[str]]:
    """Texts that make a careless parser quadratic. Their length is proportional to `count`."""
    small = "".join(call(format, {"text": "a"}))
    opener, closer = re.findall("<[^<>]+>", small)[0], re.findall("<[^<>]+>", small)[-1]
    keys = dict.fromkeys(map("key{}".format, range(count)), "a")
    return {
        "near-miss markers": cut((opener + "x" + opener[:-1] + " ") * count),
        "closers in a value": cut("".join(call(format, {"text": f"\n{closer} a" * count}))),
        "one huge delta": [(small + "text" + opener + "x") * count],
        "thousands of calls": cut(small * count),
        "thousands of keys": cut("".join(call(format, keys))),
        "calls inside reasoning": cut("<think>" + (small + " no ") * count),
        "repeated headers": cut((opener + "store") * count),
        "stray closers": cut("".join(call(format, {"text": (closer + "}") * count}))),
        "held examples": cut("```\n" + small * count),
    }
