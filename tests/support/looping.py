"""Runs tool loops through a template.

`python -m tests.support.looping FILE...` checks replay and incremental rendering on template files.
"""

import json
import random
import sys
from pathlib import Path

from tests.support.prompting import capabilities
from toolcall_proxy.core.chat import Call, Chat, Message, RawTurn, Tool
from toolcall_proxy.core.completion import Start
from toolcall_proxy.core.errors import SetupError
from toolcall_proxy.formats.writing import write_calls
from toolcall_proxy.generation.continuation import reasoning_closer
from toolcall_proxy.prompting import incremental
from toolcall_proxy.prompting.prompt import keep_prefix, render
from toolcall_proxy.prompting.replay import render_with_replay

TOOLS = [
    Tool(
        name,
        f"Does {name}.",
        {"type": "object", "properties": {"text": {"type": "string"}, "flag": {"type": "boolean"}}},
    )
    for name in ("read", "write", "list")
]
TEXTS = ["", "Plain.", " padded\n", 'a < b && "c"', "<tool_response>x</tool_response>", "</think>", "<|im_end|>", "é雪"]


def loop(model, rng, turns, *, remembered):
    """Yield each request of a conversation, with the previous turn's raw text if that turn is remembered."""
    messages = [Message("system", "Be brief.")] * rng.randrange(2) + [Message("user", "Go.")]
    effort, raw = rng.choice([None, "none", "high"]), ""
    agent_mode, reminders = rng.random() < 0.5, rng.choice([0, 0.3, 1])
    for _ in range(turns):
        chat = Chat(messages=[*messages], tools=TOOLS, effort=effort, agent_mode=agent_mode)
        yield chat, raw
        if rng.random() < 0.1:
            messages += [
                Message("assistant", "Done.", rng.choice(["", "So."])),
                Message("user", rng.choice(TEXTS) or "More."),
            ]
            raw = ""
            continue
        count = rng.choice([1, 1, 2]) if model.traits.parallel_calls else 1
        values = [(rng.choice(TOOLS).name, {"text": rng.choice(TEXTS[:4]), "flag": False}) for _ in range(count)]
        calls = [
            Call(f"call_{rng.getrandbits(96):024x}", name, json.dumps(arguments, sort_keys=True))
            for name, arguments in values
        ]
        turn = Message("assistant", calls=calls)
        if remembered:
            prompt = render(model, chat)
            thought = (
                f"Hm.{reasoning_closer(model.format, prompt.text + 'Hm.')}" if prompt.start is Start.REASONING else ""
            )
            wrapper = model.format.content.close[0] if prompt.start is Start.WRAPPED else ""
            raw = (thought + wrapper + write_calls(model.format, values)).rstrip()
            turn.written = RawTurn(raw, prompt.start, tuple(call.own_id for call in calls))
        else:
            turn.content, turn.reasoning = rng.choice(TEXTS), rng.choice(TEXTS)
        answered = calls + calls[:1] * (rng.random() < 0.08)  # Some clients send a result twice.
        raw *= answered == calls  # A second result becomes a user message, after which the prompt need not extend.
        messages += [turn, *(Message("tool", rng.choice(TEXTS), call_id=call.id) for call in answered)]
        messages += [Message("system", rng.choice(TEXTS))] * (rng.random() < reminders)


def incremental_faults(model, seed, turns=24):
    """Return the requests whose incrementally rendered prompt differs from a full rendering."""
    rng = random.Random(seed)
    chats = (chat for chat, _ in loop(model, rng, turns, remembered=seed % 2) if rng.random() < 0.8)
    return [chat for chat in chats if render(model, chat).text != render_with_replay(model, keep_prefix(model, chat))]


def extends(model, seed, turns=6):
    """Whether each prompt of a tool loop begins with the previous prompt followed by the model's raw text."""
    last = ""
    for chat, raw in loop(model, random.Random(seed), turns, remembered=True):
        text = render(model, chat).text
        if raw and not text.startswith(last + raw):
            return False
        last = text
    return True


if __name__ == "__main__":
    tried, exact, local, failed = 0, 0, 0, 0
    for file in sys.argv[1:]:
        try:
            model = capabilities(Path(file).read_text(encoding="utf-8"), bos_token="<s>", eos_token="</s>")
        except SetupError:
            continue
        tried += 1
        local += (is_incremental := incremental.renders_incrementally(model, Chat(messages=[Message("user")])))
        exact += (replays := all(extends(model, seed) for seed in range(4)))
        failed += (wrong := any(incremental_faults(model, seed) for seed in range(4)))
        if (
            notes := ["renders all"] * (not is_incremental)
            + ["replays by values"] * (not replays)
            + ["RENDERS NEW TURNS WRONGLY"] * wrong
        ):
            print(f"{file}: {', '.join(notes)}")
    print(f"Of {tried} templates, {exact} replay exactly and {local} render only what is new.")
    print(f"{tried - failed} passed, {failed} failed")
    sys.exit(bool(failed))
