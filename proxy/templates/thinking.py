"""Maps `reasoning_effort` to the thinking variables that a template reads. switches.toml lists them."""

import re
import tomllib
from pathlib import Path
from typing import get_args

from proxy.core.chat import Effort
from proxy.core.wire import Json
from proxy.templates.template import Template

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_KNOWN = tomllib.loads(Path(__file__).with_name("switches.toml").read_text(encoding="utf-8"))


def effort_variables(template: Template) -> dict[Effort, Json]:
    text, level = template.source.text + template.source.tool_text, _KNOWN["level"]
    if template.remote:  # its text is unknown, and a variable that it does not read does no harm
        text = " ".join(_KNOWN["unseen"]["reads"])

    def reads(variable: str) -> bool:
        return re.search(rf"""(?<![\w.'"]){variable}(?![\w'"])""", text) is not None

    named: list[Effort] = [one for one in _EFFORTS if re.search(f"['\"]{one}['\"]", text) and one != "none"]
    levels = named if len(named) > 1 else level["usual"]
    off = next((name for name in level["off"] if name in text), None)
    switches = {name: values for name, values in _KNOWN["switches"].items() if reads(name)}
    variables: dict[Effort, Json] = {}
    for effort in _EFFORTS:
        variables[effort] = {name: values.get(effort, values["other"]) for name, values in switches.items()}
        if reads(level["variable"]):
            variables[effort][level["variable"]] = off if effort == "none" and off else _nearest(effort, levels)
    return variables


def _nearest(effort: Effort, levels: list[Effort]) -> str:
    """The level nearest to `effort`. A tie goes to the higher one."""
    rank = {level: index for index, level in enumerate(_EFFORTS)}
    return min(reversed(levels), key=lambda level: abs(rank[level] - rank[effort]))
