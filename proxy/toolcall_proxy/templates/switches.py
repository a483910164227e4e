"""Finds the template variables that stand for each `reasoning_effort`, and the one that keeps past reasoning.

Templates share a few variable names, but not their values: `thinking_mode` is "enabled" in one template and "thinking"
in another, and many raise an error on a value that they do not know. switches.toml lists the candidates, and probes
show which of them a template accepts and acts on.
"""

import itertools
import re
import tomllib
from pathlib import Path
from typing import get_args

from toolcall_proxy.core.chat import Effort
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.templates.probes import (
    ANSWER,
    CALL,
    FOLLOW_UP,
    QUESTION,
    REASONING_FIELDS,
    SYSTEM,
    THOUGHT,
    Prober,
    calling,
    say,
    tool,
)
from toolcall_proxy.templates.template import variables_in

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_CANDIDATES = tomllib.loads(Path(__file__).with_name("switches.toml").read_text(encoding="utf-8"))
_UNKNOWN_LEVEL = "probe_level"
_OWN_VARIABLES = frozenset({"messages", "tools", "documents", "add_generation_prompt"})  # The proxy sets these itself.


def effort_variables(prober: Prober) -> dict[Effort, Json]:
    """Map each effort to variables that the template accepts. The prober must already have the message shape."""
    probe = _VariableProbe(prober)
    switches = {name: values for name, values in _CANDIDATES["switches"].items() if probe.reads(name)}
    all_on = {name: values["other"] for name, values in switches.items()}
    # A switch may have an effect only while the others are on.
    found = {
        name: _switch_values(probe, name, usual, {}) or _switch_values(probe, name, usual, all_on)
        for name, usual in switches.items()
    }
    thinking = {name: values["other"] for name, values in found.items() if values}
    found |= {
        name: _level_values(probe, name, thinking) for name in filter(probe.reads, _CANDIDATES["levels"]["variables"])
    }
    return {
        effort: probe.accepted_part(
            {name: values.get(effort, values.get("other")) for name, values in found.items() if values}
        )
        for effort in _EFFORTS
    }


def reasoning_switch(prober: Prober) -> Json:
    """Return the variable, with its value, that makes the template keep the reasoning before the last user message.

    The result is empty if the template has no such variable, or keeps that reasoning anyway. Some templates keep it
    only while tools are offered, so histories with and without tools are tried.
    """
    template, question, follow_up = prober.template, say("user", QUESTION), say("user", FOLLOW_UP)
    if not prober.thought:
        return {}
    answer = say("assistant", ANSWER) | prober.thought
    histories: list[tuple[list[Json], list[Json] | None]] = [
        ([question, *calling([CALL], prober.thought), answer, follow_up], [tool()]),
        ([question, answer, follow_up], None),
    ]

    def thoughts_kept(switch: Json) -> int:
        prompts = (prober.render(*messages, tools=tools, **prober.thinking | switch) for messages, tools in histories)
        return sum(prompt.count(THOUGHT) for prompt in prompts)

    def first_turn(switch: Json) -> list[str]:
        variables = prober.thinking | switch
        answered = prober.render(question, answer, tools=[tool()], add_generation_prompt=False, **variables)
        return [prober.tool_turn(prober.thought, **variables), answered]

    if template.remote:
        names = _CANDIDATES["unseen"]["keeps_reasoning"]
    else:
        names = sorted((variables_in(template.source.text) | variables_in(template.source.tool_text)) - _OWN_VARIABLES)
    by_default = thoughts_kept({})
    for name, value in itertools.product(names, (True, False)):
        # A variable that also changes the first turn has another purpose, such as thinking or rendering for training.
        if thoughts_kept(switch := {name: value}) > by_default and first_turn(switch) == first_turn({}):
            return switch
    return {}


class _VariableProbe:
    """Shows what a template does with a set of variables."""

    def __init__(self, prober: Prober) -> None:
        self._prober, source = prober, prober.source
        self._text = (
            " ".join(_CANDIDATES["unseen"]["reads"]) if prober.template.remote else source.text + source.tool_text
        )
        self._by_default = self._prompts({})

    def reads(self, variable: str) -> bool:
        """Whether the template may read this variable. If it cannot, the probes are saved."""
        return re.search(rf"""(?<![\w.'"]){variable}(?![\w'"])""", self._text) is not None

    def quotes(self, word: str) -> bool:
        return f"'{word}'" in self._text or f'"{word}"' in self._text

    def render(self, variables: Json) -> str:
        """Return the probes' prompts, joined, or an empty string if the variables cause an error in any of them."""
        prompts = self._prompts(variables)
        refused = any(before and not after for before, after in zip(self._by_default, prompts, strict=True))
        return "" if refused else "".join(prompts)

    def accepted_part(self, variables: Json) -> Json:
        """Leave out the variables that the template refuses in this combination, such as a level with thinking off."""
        if self.render(variables):
            return variables
        kept: Json = {}
        for name, value in variables.items():
            if self.render(kept | {name: value}):
                kept[name] = value
        return kept

    def _prompts(self, variables: Json) -> list[str]:
        """A variable may affect only the system message or past reasoning, so a plain question is not enough."""
        question, thought = say("user", QUESTION), dict.fromkeys(REASONING_FIELDS, THOUGHT)
        history = say("system", SYSTEM), question, say("assistant", ANSWER) | thought, say("user", FOLLOW_UP)
        return [
            self._prober.render(question, **variables),
            self._prober.render(*history, **variables),
            self._prober.tool_turn(thought, **variables),
        ]


def _switch_values(probe: _VariableProbe, name: str, usual: Json, others: Json) -> Json:
    """Return the first values that the template accepts and tells apart, in the form of `usual`, or an empty dict."""
    candidates = [] if isinstance(usual["other"], str) else [usual]
    if "none" in usual and isinstance(usual["other"], bool | str):
        off = [*filter(probe.quotes, _CANDIDATES["words"]["off"]), usual["none"], False]
        on = [*filter(probe.quotes, _CANDIDATES["words"]["on"]), usual["other"], True]
        candidates += ({"none": none, "other": other} for none, other in itertools.product(off, on))
    for values in candidates:
        prompts = {probe.render(others | {name: value}) for value in values.values()}
        if len(prompts) > 1 and all(prompts):
            return values
    return {}


def _level_values(probe: _VariableProbe, name: str, thinking: Json) -> Json:
    """Return the level to set for each effort, or an empty dict if the template accepts no effort's name."""

    def render(level: str) -> str:
        return probe.render(thinking | {name: level}).lower()

    unknown = render(_UNKNOWN_LEVEL)

    def is_known(level: str) -> bool:
        """Whether the template accepts the level, and treats it otherwise than an arbitrary word."""
        return render(level) not in ("", unknown.replace(_UNKNOWN_LEVEL, level))

    # A template's default level gives the same prompt as an arbitrary word, so only the template's text reveals it.
    levels = [level for level in _EFFORTS[1:] if is_known(level) or (probe.quotes(level) and render(level))]
    if len(levels) < 2:
        levels = [level for level in _EFFORTS if level in (*levels, *_CANDIDATES["levels"]["usual"]) and render(level)]
    if not levels:
        return {}
    values: Json = {effort: _nearest(effort, levels) for effort in _EFFORTS}
    # The default may also be off. Its word is then quoted, is not merely printed, and gives a prompt of its own.
    off_by_default = _UNKNOWN_LEVEL not in unknown and unknown not in ("", *map(render, levels))
    quoted = [*filter(probe.quotes, _CANDIDATES["words"]["off"])]
    off = [*filter(is_known, [*quoted, "none"]), *(quoted if off_by_default else ())]
    return values | {"none": off[0]} if off else values


def _nearest(effort: Effort, levels: list[Effort]) -> str:
    """Return the level nearest to `effort`. A tie goes to the higher level."""
    rank = {level: index for index, level in enumerate(_EFFORTS)}
    return min(reversed(levels), key=lambda level: abs(rank[level] - rank[effort]))
