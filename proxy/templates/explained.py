"""Finds the call syntax in a template's instructions to the model, for templates that write no past calls."""

import re

from proxy.formats.schema import HOLE, Format, lead
from proxy.formats.writing import write_json
from proxy.templates import probes
from proxy.templates.samples import TAG, Sample

_KEY = r"""["'](name|arguments|parameters)["']\s*:"""
_JSON_CALL = re.compile(
    rf"\{{\s*{_KEY}(?:(?!{probes.TOOL}|{probes.DESCRIPTION}|description).){{1,120}}?{_KEY}", re.DOTALL
)
_PYTHON_CALLS = re.compile(r"\[\s*\w+\(\w+=")
_OPENER = re.compile(rf"""(?P<opener>{TAG}|```\w*|\{{\s*"\w+"\s*:)?\s*(?P<list>\[)?\s*\Z""")


def named_in(text: str, formats: list[Format], favourite: str) -> Format | None:
    """Of the formats whose markers are all in the text, the one with the most. Exact whitespace breaks ties."""

    def rank(format: Format) -> tuple[int, int, bool]:
        spelled = (marker for marker in _markers(format) if re.search(_exactly(marker), text))
        exact = sum(len(marker) - len(marker.strip()) + 1 for marker in spelled) if format.argument else 0
        return len(_markers(format)), exact, format.name == favourite

    return max((format for format in formats if _is_named_in(text, format)), key=rank, default=None)


def _is_named_in(text: str, format: Format) -> bool:
    return all(lead(marker) and lead(marker) in text for marker in _markers(format))


def example_in(instructions: str) -> Sample | None:
    """The probe's call, in the syntax of the JSON or Python example that the instructions give."""
    if example := _JSON_CALL.search(instructions):
        key = next((key for key in example.groups() if key != "name"), "arguments")
        call, start = write_json({"name": probes.TOOL, key: probes.ARGUMENTS}), example.start()
    elif example := _PYTHON_CALLS.search(instructions):
        keywords = ", ".join(f"{key}={value!r}" for key, value in probes.ARGUMENTS.items())
        call, start = f"{probes.TOOL}({keywords})", example.start() + 1
    else:
        return None
    frame = _OPENER.search(instructions, max(0, start - 100), start)
    opener = (frame and frame["opener"]) or ""
    body = f"[{call}]" if frame and frame["list"] else call
    closer = "```" if opener.startswith("`") else "}" if opener.startswith("{") else ""
    if opener[:1] in ("<", "[") and (tag := re.compile(rf"[\]}})]\s*({TAG})").search(instructions, start, start + 500)):
        closer = tag[1] if "/" in tag[1] or "end" in tag[1].lower().replace("im_end", "") else ""
    return Sample("", "\n".join(filter(None, (opener, body, closer))), [probes.CALL])


def _markers(format: Format) -> list[str]:
    pairs = filter(None, (format.content, format.group, format.call[0], format.argument))
    return [marker for pair in pairs for marker in (pair.open[0], *pair.close[:1])]


def _exactly(marker: str) -> str:
    return r"[^\n]+?".join(map(re.escape, HOLE.split(marker)[::2]))
