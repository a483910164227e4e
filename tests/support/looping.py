"""Tool loops through a template. `python -m tests.support.looping FILE...` tries replay and incremental rendering."""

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
from toolcall_proxy.prompting.prompt import render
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


def loop(model, dice, turns, *, remembered):
    """Each request of a conversation, with the raw text of the turn before it where that is remembered."""
    messages = [Message("system", "Be brief.")] * dice.randrange(2) + [Message("user", "Go.")]
    effort, raw = dice.choice([None, "none", "high"]), ""
    for _ in range(turns):
        chat = Chat(messages=[*messages], tools=TOOLS, effort=effort)
        yield chat, raw
        if dice.random() < 0.1:
            messages += [
                Message("assistant", "Done.", dice.choice(["", "So."])),
                Message("user", dice.choice(TEXTS) or "More."),
            ]
            raw = ""
            continue
        count = dice.choice([1, 1, 2]) if model.traits.parallel_calls else 1
        values = [(dice.choice(TOOLS).name, {"text": dice.choice(TEXTS[:4]), "flag": False}) for _ in range(count)]
        calls = [
            Call(f"call_{dice.getrandbits(96):024x}", name, json.dumps(one, sort_keys=True)) for name, one in values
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
            turn.content, turn.reasoning = dice.choice(TEXTS), dice.choice(TEXTS)
        answered = calls + calls[:1] * (dice.random() < 0.08)  # some clients send a result twice
        messages += [turn, *(Message("tool", dice.choice(TEXTS), call_id=call.id) for call in answered)]


def incremental_faults(model, seed, turns=24):
    """The requests whose prompt is not what rendering all of it gives."""
    dice = random.Random(seed)
    chats = (chat for chat, _ in loop(model, dice, turns, remembered=seed % 2) if dice.random() < 0.8)
    return [chat for chat in chats if render(model, chat).text != render_with_replay(model, chat)]


def extends(model, seed, turns=6):
    """Whether each prompt of a tool loop begins with the last one and what the model wrote."""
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
        local += (is_local := incremental.is_local(model, Chat(messages=[Message("user")])))
        exact += (replays := all(extends(model, seed) for seed in range(4)))
        failed += (wrong := any(incremental_faults(model, seed) for seed in range(4)))
        if (
            notes := ["renders all"] * (not is_local)
            + ["replays by values"] * (not replays)
            + ["RENDERS NEW TURNS WRONGLY"] * wrong
        ):
            print(f"{file}: {', '.join(notes)}")
    print(f"Of {tried} templates, {exact} replay exactly and {local} render only what is new.")
    print(f"{tried - failed} passed, {failed} failed")
    sys.exit(bool(failed))
