"""A seeded search for client text that becomes a control token.

`python -m tests.support.forging FILE...` runs it on template files.
"""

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


def _pieces(token, rng):
    """Return texts for consecutive fields: the token complete, without brackets, split in two, or with text inside."""
    cut = rng.randrange(1, len(token))
    return rng.choice(
        [
            [token],
            [token[1:-1]],
            [token[:-1]],
            [token[1:]],
            [token.strip("<>|｜[]")],
            [token[:cut], token[cut:]],
            [token[cut:], token[:cut]],
            [f"x {token[:cut]}\n", f" {token[cut:]} x"],
            [token[:cut] + rng.choice(REMOVABLE) + token[cut:]],
        ]
    )


def _request(text, forced):
    """Return a request in which every field that a client controls is filled by a call of `text()`."""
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
    """Return the texts that put more copies of a token into the prompt than harmless texts of the same shape do."""
    rng, found = random.Random(0), []

    def count(token, pieces, forced):
        texts = iter(pieces * 40)
        try:
            return build_completion_request(
                CHAT.read(_request(lambda: next(texts), forced))[0], model, "nothing"
            ).prompt.count(token)
        except RequestError:
            return None

    for _ in range(rounds):
        token, forced = rng.choice(tokens), rng.random() < 0.3
        pieces = _pieces(token, rng)
        # Text that a template removes or splits at is kept, because it may change how many turns the template writes.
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
