"""Asking again: the model is told what was wrong and, since told alone it would apologise, made to call."""

import contextlib

from msgspec.structs import replace

from proxy.constraints.constraint import call_opener, constrain
from proxy.core.chat import Chat, Message, ToolChoice
from proxy.core.errors import RequestError
from proxy.core.plan import Constraint, Start, Support
from proxy.core.schemas import Schema, rewritten
from proxy.formats.schema import fill
from proxy.generation.drafts import Draft
from proxy.generation.segments import Segment, reasoning_closer
from proxy.generation.verifying import Again
from proxy.prompting.prompt import render
from proxy.prompting.rendering import sample
from proxy.templates.probes import ANSWER, QUESTION
from proxy.templates.profile import Profile

_MAX_LISTED = 40  # faults, or tools' names
# A grammar meets these by ending a value early, or by drawing it out. They are only validated.
_BOUNDS = {
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}


def ask_again(again: Again, chat: Chat, profile: Profile, support: Support) -> Segment:
    format, cause = profile.format, again.fault.cause
    bridge, start = _bridge(_complaint(again, chat), chat, profile)
    if cause in ("empty_answer", "invalid_answer"):
        return Segment(cause, constrain(chat, format, start, profile.thinks, support), bridge, start)
    if start is Start.REASONING:  # it has thought this turn through already
        bridge, start = bridge + reasoning_closer(format, bridge), Start.AFTER_REASONING
    if not again.drafts:
        return Segment(cause, constrain(chat, format, start, False, support), bridge, start, quiet=True)
    return Segment(cause, _forcing(again.drafts, chat, profile, start, support), bridge, start, quiet=True)


def _complaint(again: Again, chat: Chat) -> str:
    if not again.drafts:
        return f"{again.fault.message}. {'Call a tool now' if again.fault.cause == 'no_call' else 'Answer again'}."
    faults = [draft.fault for draft in again.drafts[:_MAX_LISTED] if draft.fault]
    lines = [f"{fault.message}." for fault in faults]
    if any(fault.cause == "unknown_tool" for fault in faults):
        names = [tool.name for tool in chat.callable_tools]
        lines += [f"The tools are: {', '.join(names)}."] if len(names) <= _MAX_LISTED else []
        lines.append("If you meant one of the tools, use its name and the same arguments. If not, change nothing.")
    lines.append(f"Write {'these calls' if len(faults) > 1 else 'this call'} again, in full.")
    return " ".join(lines + (["Do not repeat your other calls."] if again.others_stand else []))


def _bridge(complaint: str, chat: Chat, profile: Profile) -> tuple[str, Start]:
    """What the template writes from the end of an answer, over the user's next message, to the next answer."""
    messages = [Message("user", QUESTION), Message("assistant", ANSWER), Message("user", complaint)]
    prompt, content = render(profile, sample(profile, chat, messages)), profile.format.content
    bridge = prompt.text.partition(ANSWER)[2]
    if content and not profile.format.channels:  # the model has closed its own answer, or never opened one
        bridge = bridge.lstrip().removeprefix(fill(content.close[0]).strip())
    return bridge, prompt.start


def _forcing(drafts: list[Draft], chat: Chat, profile: Profile, start: Start, support: Support) -> Constraint:
    """A grammar only where the values were read beyond doubt: forced past a stray quote, a model ends its string."""
    if all(not draft.doubtful and draft.fault and draft.fault.cause == "invalid_arguments" for draft in drafts):
        names = {draft.name for draft in drafts}
        tools = [
            replace(tool, parameters=rewritten(tool.parameters, _unbounded))
            for tool in chat.tools
            if tool.name in names
        ]
        forced = Chat(messages=chat.messages, tools=tools, choice=ToolChoice("required", single=len(drafts) == 1))
        with contextlib.suppress(RequestError):  # a schema that no grammar can hold
            return constrain(forced, profile.format, start, False, support)
    first = drafts[0]
    return call_opener(profile.format, start, "" if first.fault and first.fault.cause == "unknown_tool" else first.name)


def _unbounded(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in _BOUNDS}
