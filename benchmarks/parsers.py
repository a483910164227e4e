"""Measures one parser's CPU time for each delta. Run it in that parser's own environment: python -m benchmarks.parsers NAME

An adapter takes a format and the deltas, and returns the functions `feed` and `finish`. The adapter is not timed.
"""

import functools
import gc
import json
import statistics
import sys
import time
from json.encoder import encode_basestring

from benchmarks import workloads
from benchmarks.workloads import TOOLS

# A parser whose cost grows with the argument's length is stopped after this time. Its mean so far is a lower bound.
CAP_SECONDS = 1.0
REPEAT_SECONDS = 0.25
BATCH = 250


def floor(format, deltas):
    """The least that any parser must do: one search for a marker, and one JSON escape."""
    return (lambda delta: ("<" in delta, encode_basestring(delta))), list


@functools.cache
def _our_format(name):
    from toolcall_proxy.formats.catalogue import Catalogue

    return Catalogue().find(name)


def ours(format, deltas):
    from toolcall_proxy.parsing.parser import FormatParser

    parser = FormatParser(_our_format(format), {"store": TOOLS[0]["function"]["parameters"]})
    return parser.feed, lambda: parser.finish("stop")


def transformers(format, deltas):
    from transformers.utils.chat_parsing import ResponseParser

    call = {"close": "</tool_call>", "repeats": True}
    if format == "hermes":
        call |= {"open": "<tool_call>", "content": "json", "transform": {"type": "function", "function": "{content}"}}
    elif format == "qwen3_xml":
        call |= {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
    else:
        return None
    template = {"start_anchor": "assistant\n", "fields": {"tool_calls": call, "content": {"content": "text"}}}
    parser = ResponseParser(template, prefix="", tools=TOOLS)
    return parser.feed, parser.finalize


class _Vocabulary:
    """A tokenizer in which each distinct delta is a token, so that decoding costs vLLM next to nothing."""

    all_special_tokens, all_special_ids = ("<|im_end|>",), (0,)
    added = ("<|im_end|>", "<tool_call>", "</tool_call>", "<think>", "</think>", "｜DSML｜")

    def __init__(self, deltas):
        self.tokens = [*dict.fromkeys([*self.added, *deltas])]
        self.ids = {token: id for id, token in enumerate(self.tokens)}

    def get_vocab(self):
        return {token: self.ids[token] for token in self.added}

    def decode(self, ids, **options):
        return "".join(self.tokens[id] for id in ids)


def vllm(format, deltas):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser.parser_manager import ParserManager

    request = ChatCompletionRequest(model="m", messages=[{"role": "user", "content": "Hi"}], tools=TOOLS, stream=True)
    vocabulary = _Vocabulary(deltas)
    parse = ParserManager.get_parser(tool_parser_name=format, enable_auto_tools=True)(
        vocabulary, request.tools
    ).parse_delta
    return (
        lambda delta: parse(delta, [vocabulary.ids[delta]], request, [0], finished=False),
        lambda: parse("", [], request, [0], finished=True),
    )


def sglang(format, deltas):
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    name = {"qwen3_xml": "qwen3_coder", "deepseek_v32": "deepseekv32"}.get(format, format)
    parse = FunctionCallParser([Tool(**tool) for tool in TOOLS], name).parse_stream_segments
    return parse, lambda: parse("", finished=True)


def cost(adapter, format, deltas):
    """Returns the µs for each delta, and whether the time limit stopped the run.

    Each batch of deltas counts with its least time in several runs. Taking the least of complete runs would favour short
    texts, which fit between a shared machine's slow spells.
    """
    batches, spent = [deltas[at : at + BATCH] for at in range(0, len(deltas), BATCH)], 0.0
    least = [float("inf")] * len(batches)
    for run in range(1000):
        if not (made := adapter(format, deltas)):
            return None
        (feed, finish), taken = made, 0.0
        for index, batch in enumerate(batches):
            if taken > CAP_SECONDS:
                return taken / (index * BATCH) * 1e6, True
            start = time.process_time()
            for delta in batch:
                feed(delta)
            if batch is batches[-1]:
                finish()
            seconds = time.process_time() - start
            least[index], taken = min(least[index], seconds), taken + seconds
        spent += taken
        if spent > (REPEAT_SECONDS if run >= 7 else CAP_SECONDS):
            break
    return sum(least) / len(deltas) * 1e6, False


def growth(format):
    """For each hostile text, the factor by which our time for each character grows at four times the length."""
    small, large = workloads.hostile(format, 500), workloads.hostile(format, 2000)

    def per_character(deltas):
        return cost(ours, format, deltas)[0] * len(deltas) / sum(map(len, deltas))

    def ratio(name):
        """The two lengths alternate, so that a slow spell of the machine does not pass for growth."""
        rounds = [(per_character(large[name]), per_character(small[name])) for _ in range(5)]
        return statistics.median(long / short for long, short in rounds)

    return {name: ratio(name) for name in small}


def _check_ours(format, deltas, arguments):
    from toolcall_proxy.core.answers import fold

    feed, finish = ours(format, deltas)
    answer = fold([event for delta in deltas for event in feed(delta)] + finish())
    if [json.loads(call.arguments) for call in answer.calls] != ([arguments] if arguments else []):
        raise AssertionError(f"{format} was parsed wrongly")


def main(name):
    adapter, costs = {adapter.__name__: adapter for adapter in (floor, ours, transformers, vllm, sglang)}[name], {}
    gc.disable()
    for format in workloads.FORMATS:
        for workload, (deltas, arguments) in workloads.usual(format).items():
            if adapter is ours:
                _check_ours(format, deltas, arguments)
            costs.setdefault(format, {})[workload] = cost(adapter, format, deltas)
    print(json.dumps(costs))


if __name__ == "__main__":
    main(sys.argv[1])
