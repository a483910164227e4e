"""A seeded search for client text that becomes a control token. `python -m tests.support.forging FILE...` tries templates."""

import json
import random
import re
import sys
from pathlib import Path

from tests.support.prompting import capabilities
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.prompting.prompt import build_completion_request

REMOVABLE = ["/think", "/no_think", "<think>", "</think>", "<|channel>x<channel|>", " ", "\n"]


def _pieces(token, dice):
    """Texts for places that follow one another: the token whole, without its brackets, in two, or with a middle."""
    cut = dice.randrange(1, len(token))
    return dice.choice(
        [
            [token],
            [token[1:-1]],
            [token[:-1]],
            [token[1:]],
            [token.strip("<>|｜[]")],
            [token[:cut], token[cut:]],
            [token[cut:], token[:cut]],
            [f"x {token[:cut]}\n", f" {token[cut:]} x"],
            [token[:cut] + dice.choice(REMOVABLE) + token[cut:]],
        ]
    )


def _request(text, forced):
    """`text()` fills every place that a client controls."""
    name, id = text(), text()
    schema = {
        "type": "object",
        "properties": {text(): {"type": "string", "description": text(), text(): text(), "enum": [text()]}},
    }
    tool = {"function": {"name": name, "description": text(), "parameters": schema | {text(): text()}}}
    arguments = json.dumps({text(): text(), "list": [text(), {text(): text()}]})
    messages = [
        {"role": "system", "content": text()},
        {"role": "user", "content": text(), "name": text()},
        {"role": "assistant", "reasoning": text(), "content": text()},
        {"role": "user", "content": text()},
        {
            "role": "assistant",
            "reasoning": text(),
            "content": text(),
            "tool_calls": [{"id": id, "function": {"name": text(), "arguments": arguments}}],
        },
        {"role": "tool", "tool_call_id": id, "content": text()},
    ]
    body = {"messages": messages, "tools": [tool], "documents": [{"title": text(), "text": text()}]}
    return body | {"tool_choice": "required" if forced else "auto"}


def forgeries(model, tokens, rounds):
    """The texts with which a prompt held more of a token than with those same texts made harmless."""
    dice, found = random.Random(0), []

    def count(token, pieces, forced):
        texts = iter(pieces * 40)
        try:
            return build_completion_request(
                CHAT.read(_request(lambda: next(texts), forced))[0], model, "nothing"
            ).prompt.count(token)
        except RequestError:
            return None

    for _ in range(rounds):
        token, forced = dice.choice(tokens), dice.random() < 0.3
        pieces = _pieces(token, dice)
        # What a template removes or splits at stays, since that may change how many turns it writes.
        harmless = [
            "".join(
                part if part in REMOVABLE else "q" * len(part)
                for part in re.split(f"({'|'.join(map(re.escape, REMOVABLE))})", piece)
            )
            for piece in pieces
        ]
        own = count(token, harmless, forced)
        if own is not None and (count(token, pieces, forced) or 0) > own:
            found.append(pieces)
    return found


if __name__ == "__main__":
    tried = failed = 0
    for file in sys.argv[1:]:
        try:
            model = capabilities(Path(file).read_text(encoding="utf-8"), bos_token="<s>", eos_token="</s>")
        except SetupError as error:
            print(f"{file}: not tried: {str(error)[:100]}")
            continue
        tried += 1
        if found := forgeries(model, sorted(model.escaper.tokens), rounds=150):
            failed += 1
            print(f"{file}: {len(found)} forgeries, such as {found[:3]}")
    print(f"{tried - failed} passed, {failed} failed")
    sys.exit(bool(failed))
