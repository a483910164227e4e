"""Grammars are run by llguidance, an implementation of GBNF that is not ours, over single bytes."""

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
    def __init__(self, gbnf):
        self._fresh = llguidance.LLMatcher(TOKENIZER, llguidance.grammar_from("gbnf", gbnf), log_level=0)
        assert not self._fresh.get_error()

    def accepts(self, text):
        matcher = self._fresh.deep_copy()
        return matcher.consume_tokens([*text.encode()]) and matcher.is_accepting()

    def begins(self, text):
        return self._fresh.deep_copy().consume_tokens([*text.encode()])

    def sample(self, dice, goals):
        """A random walk that now and then tries to write one of `goals`, without which free text would never end.

        Like a model, it writes no NUL.
        """
        matcher, written = self._fresh.deep_copy(), b""
        while not (matcher.is_accepting() and (matcher.is_stopped() or dice.random() < 0.5)):
            goal = [*dice.choice(goals).encode()]
            if not (dice.random() < 0.7 and matcher.validate_tokens(goal) == len(goal)):
                allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:END]) if bias and byte]
                if not allowed and matcher.is_accepting():
                    break
                goal = [
                    dice.choice(allowed if dice.random() < 0.1 else [byte for byte in allowed if byte < 127] or allowed)
                ]
            assert matcher.consume_tokens(goal)
            written += bytes(goal)
        return written.decode()


def without_release(gbnf):
    """The grammar less its root's second alternative, by which a marker in a string frees the rest of the turn."""
    root, _, rules = gbnf.partition("\n")
    return root.partition(" | ")[0] + "\n" + rules


def grammar_for(format, schemas=(), *, start=Start.TURN, thinks=False, mode="required", strict=True, **fields):
    tools = [Tool(f"tool{at}", "", schema, strict) for at, schema in enumerate(schemas)]
    chat = Chat(messages=[Message("user")], tools=tools, choice=ToolChoice(mode), **fields)
    return constrain(chat, format, start, thinks, "grammar")
