"""Runs grammars with llguidance, an independent implementation of GBNF, on a vocabulary of single bytes."""

import llguidance

from toolcall_proxy.constraints.constraint import constrain
from toolcall_proxy.core.chat import Chat, Message, Tool, ToolChoice
from toolcall_proxy.core.completion import Start

END = 256


class Bytes:
    eos_token_id, bos_token_id, special_token_ids = END, None, (END,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, text):
        return [*text]


TOKENIZER = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))


class Grammar:
    """A compiled grammar. `accepts` tests a complete text, and `begins` tests a prefix."""

    def __init__(self, gbnf):
        self._fresh = llguidance.LLMatcher(TOKENIZER, llguidance.grammar_from("gbnf", gbnf), log_level=0)
        assert not self._fresh.get_error()

    def accepts(self, text):
        matcher = self._fresh.deep_copy()
        return matcher.consume_tokens([*text.encode()]) and matcher.is_accepting()

    def begins(self, text):
        return self._fresh.deep_copy().consume_tokens([*text.encode()])

    def sample(self, rng, goals):
        """A random walk that now and then tries to write one of `goals`, without which free text would never end.

        Like a model, it writes no NUL.
        """
        matcher, written = self._fresh.deep_copy(), b""
        while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.5)):
            goal = [*rng.choice(goals).encode()]
            if not (rng.random() < 0.7 and matcher.validate_tokens(goal) == len(goal)):
                allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:END]) if bias and byte]
                if not allowed and matcher.is_accepting():
                    break
                goal = [
                    rng.choice(allowed if rng.random() < 0.1 else [byte for byte in allowed if byte < 127] or allowed)
                ]
            assert matcher.consume_tokens(goal)
            written += bytes(goal)
        return written.decode()


def without_release(gbnf):
    """Remove the root's second alternative, which stops constraining the turn after a marker inside a string."""
    root, _, rules = gbnf.partition("\n")
    return root.partition(" | ")[0] + "\n" + rules


def grammar_for(format, schemas=(), *, start=Start.TURN, thinks=False, mode="required", strict=True, **fields):
    tools = [Tool(f"tool{at}", "", schema, strict) for at, schema in enumerate(schemas)]
    chat = Chat(messages=[Message("user")], tools=tools, choice=ToolChoice(mode), **fields)
    return constrain(chat, format, start, thinks, "grammar")
