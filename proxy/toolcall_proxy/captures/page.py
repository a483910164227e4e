"""Renders the report as one HTML file that loads nothing and runs no script but its own."""

import base64
import hashlib
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from toolcall_proxy.captures import summary, wording
from toolcall_proxy.captures.cases import SHORTEST_EXCERPT, Case

_FOLDER = Path(__file__).parent
# Each excerpt gets an equal share of the page's text, within bounds, so that a large report still opens.
_PAGE_CHARACTERS, _LONGEST_EXCERPT = 2_000_000, 4000
# Control characters, those that reorder or hide text, and the surrogates of a file name that is not UTF-8.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060\u2066-\u2069\ufeff\ud800-\udfff]")


def render(cases: Sequence[Case], skipped: Sequence[str], format_files: Sequence[str] = ()) -> Iterator[str]:
    """Yield the page in pieces. `skipped` holds the reason for each file that was left out."""
    cases = sorted(cases, key=lambda case: case.time, reverse=True)
    shown = [case for case in cases if case.status != "clean"]
    excerpts = sum(len(case.faults) or 1 for case in shown)
    style, script = ((_FOLDER / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))

    def replay(case: Case) -> str:
        flags = (word for file in format_files for word in ("--format-file", file))
        file = f"./{case.file}" if str(case.file).startswith("-") else str(case.file)
        return shlex.join(["toolcall-proxy", "parse", file, *flags])

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "percent_of": _percent_of}
    return environment.get_template("page.html").generate(
        style_hash=_hash(style),
        script_hash=_hash(script),
        style=Markup(style),
        script=Markup(script),
        cases=cases,
        shown=shown,
        skipped=skipped,
        totals=summary.Totals(cases),
        models=summary.by_model(cases),
        rows=summary.by_tool_and_cause(cases),
        results={fault.status for case in shown for fault in case.faults} | {"error" for case in shown if case.error},
        prompts=summary.PromptTotals(cases),
        prefix_breaks=summary.by_prefix_break(cases),
        timeline=summary.timeline(cases) if cases else None,
        width=max(SHORTEST_EXCERPT, min(_LONGEST_EXCERPT, _PAGE_CHARACTERS // (excerpts or 1))),
        wording=wording,
        replay=replay,
    )


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _visible(value: object) -> object:
    """Spell out the characters that would not show. A `Markup` value has been processed already."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], value) if type(value) is str else value


def _percent_of(part: int, total: int) -> str:
    """Format a share. Rounding never turns it into 0% or 100%."""
    if not total:
        return "–"
    percent = 100 * part / total
    if 0 < percent < 0.1:
        return "<0.1%"
    return ">99%" if 99 < percent < 100 else f"{percent:.{int(0 < percent < 10)}f}%"
