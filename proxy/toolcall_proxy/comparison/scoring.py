"""Turns the exchanges of both sides into the rows of a table, and says in words what they show."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from toolcall_proxy.comparison.conversations import LOOP, QUESTIONS, Exchange, Side, has_markup, same_calls
from toolcall_proxy.formats.definition import Format

# Smaller differences count as a tie. Some engines cache whole blocks of tokens, and the wait is a single sample.
_TOKEN_MARGIN = 64
_WAIT_MARGIN_SECONDS, _WAIT_MARGIN_SHARE = 0.2, 1 / 3
_PARSER_FLAGS = {
    "vllm": "--enable-auto-tool-choice and --tool-call-parser",
    "sglang": "--tool-call-parser",
    "llamacpp": "--jinja",
}


class Row(NamedTuple):
    """One measure of both sides. A value is None if it could not be measured, and so then is `better`."""

    name: str
    engine: float | None
    proxy: float | None
    better: Literal["engine", "proxy", "same"] | None
    out_of: int | None = None
    unit: str = ""


def rows(engine: Side, proxy: Side, format: Format) -> list[Row]:
    def count(name: str, judge: Callable[[Side], list[bool]], *, good: bool) -> Row:
        first, second = judge(engine), judge(proxy)
        return _row(name, sum(first), sum(second), more_is_better=good)._replace(out_of=len(first))

    def right_calls(conversation: str) -> Row:
        def judge(side: Side) -> list[bool]:
            return [one.is_right for one in side.exchanges if one.wanted and one.conversation == conversation]

        return count(f"Right calls: {conversation}", judge, good=True)

    waits = [side.replies(LOOP)[-1].wait for side in (engine, proxy)]
    wait_margin = max(_WAIT_MARGIN_SECONDS, _WAIT_MARGIN_SHARE * max(wait or 0 for wait in waits))
    return [
        *map(right_calls, [LOOP, *(question.name for question in QUESTIONS)]),
        count("Same calls streamed and not", _agreements, good=True),
        count("Markup leaked as text", lambda side: [_leaks(one, format) for one in side.exchanges], good=False),
        count("Failed requests", lambda side: [bool(one.reply.error) for one in side.exchanges], good=False),
        _row("Prompt tokens read again", _read_again(engine), _read_again(proxy), margin=_TOKEN_MARGIN),
        _row("First token of the second question", waits[0], waits[1], margin=wait_margin)._replace(unit="s"),
    ]


def _row(
    name: str, engine: float | None, proxy: float | None, *, more_is_better: bool = False, margin: float = 0
) -> Row:
    if engine is None or proxy is None:
        return Row(name, engine, proxy, None)
    if abs(engine - proxy) <= margin:
        return Row(name, engine, proxy, "same")
    return Row(name, engine, proxy, "proxy" if (proxy > engine) == more_is_better else "engine")


def _leaks(exchange: Exchange, format: Format) -> bool:
    return has_markup(exchange.reply.content, format, exchange.tools)


def _agreements(side: Side) -> list[bool]:
    """For each question, whether both requests succeeded and gave the same calls, be they right or wrong."""
    pairs = (side.replies(question.name) for question in QUESTIONS)
    return [not (a.error or b.error) and same_calls(a.decoded_calls, b.decoded_calls) for a, b in pairs]


def _read_again(side: Side) -> int | None:
    """Add up, over the tool loop, the tokens of each prompt that the next request did not find in the cache."""
    replies = side.replies(LOOP)
    usages = [reply.usage for reply in replies if reply.usage]
    # vLLM may leave the count out when it is 0, so it is unknown only if no response has it.
    if len(usages) < len(replies) or all(usage.cached is None for usage in usages):
        return None
    return sum(max(0, min(before.prompt, now.prompt) - (now.cached or 0)) for before, now in pairwise(usages))


def verdict(table: list[Row]) -> str:
    proxy, engine = (sum(row.better == side for row in table) for side in ("proxy", "engine"))
    if proxy:
        return f"The proxy did better in {proxy} of {len(table)} rows, and the engine in {engine or 'none'}."
    if engine:
        return f"The engine did better in {engine} of {len(table)} rows, and the proxy in none."
    return "The engine did as well as the proxy in every row that was measured."


def notes(engine: Side, proxy: Side, backend: str) -> Iterator[str]:
    """Yield what a reader must know to weigh the table."""
    replies = [exchange.reply for exchange in engine.exchanges]
    if all(reply.error and "tool" not in reply.error.lower() for reply in replies):
        yield "The engine's chat route failed on every request, so there was nothing to compare the proxy with."
    elif not any(reply.calls for reply in replies):
        if any(exchange.reply.calls for exchange in proxy.exchanges):
            flags = f" (see its {_PARSER_FLAGS[backend]})" if backend in _PARSER_FLAGS else ""
            yield (
                "The engine returned no call at all, so it seems to have no tool parser turned on for this model. "
                f"If it has one{flags}, turn it on and compare again."
            )
        else:
            yield "Neither side returned a call. `toolcall-proxy check` may tell why."
    for outcome, usage in proxy.warmings:
        if outcome == "completed":
            tokens = usage.prompt - (usage.cached or 0)
            yield f"In the pause, the proxy had the engine read up to {tokens} tokens ahead. The table leaves them out."
        elif outcome == "cancelled":
            yield "The engine was still reading ahead for the proxy when the pause ended. --pause makes it longer."
    if any(side.replies(LOOP)[-1].usage and _read_again(side) is None for side in (engine, proxy)):
        yield "The tokens read again are unknown where a request failed, or the engine reports no cached tokens."
    if cut := sum(one.reply.finish == "length" for side in (engine, proxy) for one in side.exchanges):
        yield f"""The token limit cut {cut} of the answers. Raise it with --sampling '{{"max_tokens": 4096}}'."""


def faults(side: Side, format: Format) -> Iterator[tuple[Exchange, str]]:
    """Yield each exchange that went wrong, with what the client got."""
    for exchange in side.exchanges:
        reply = exchange.reply
        calls = "; ".join(f"{call.name} {' '.join(call.arguments.splitlines())}" for call in reply.calls.values())
        if reply.error:
            yield exchange, f"error: {reply.error}"
        elif _leaks(exchange, format):
            yield exchange, f"markup in the text: {reply.content!r}"
        elif exchange.wanted and not exchange.is_right:
            yield exchange, calls or f"no call: {reply.content!r}"
