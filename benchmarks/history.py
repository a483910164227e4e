"""CPU time for a long agent history, in the measured side's environment.

python -m benchmarks.history NAME KILOBYTES[,KILOBYTES] TEMPLATE...
"""

import gc
import json
import statistics
import sys
import time
from pathlib import Path

from benchmarks.workloads import SOURCE, repeated

ROUNDS = 11
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def request(kilobytes):
    properties = {
        f"option_{at}": {"type": "string", "description": "What this option changes, and how."} for at in range(5)
    }
    schema = {"type": "object", "properties": properties, "required": ["option_0"]}
    tools = [
        {
            "type": "function",
            "function": {"name": f"tool_{at}", "description": "Does one job. " * 10, "parameters": schema},
        }
        for at in range(40)
    ]
    messages = [{"role": "system", "content": "Work carefully. " * 100}, {"role": "user", "content": "Fix the build."}]
    for turn in range(kilobytes // 2):
        function = {
            "name": f"tool_{turn % 40}",
            "arguments": json.dumps({"option_0": f"src/file_{turn}.py", "option_1": "all"}),
        }
        messages += (
            {
                "role": "assistant",
                "content": "Next file.",
                "tool_calls": [{"id": f"call{turn:05}", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": f"call{turn:05}", "content": repeated(SOURCE, 1500)},
        )
    return {"messages": messages, "tools": tools}


def ours(template, body):
    """From the client's bytes to the backend's: decoding, checks, repair, escaping, rendering and encoding.

    Each request is of a conversation that is new, so all of it is rendered.
    """
    import msgspec

    from toolcall_proxy.apis.chat.reader import CHAT
    from toolcall_proxy.core.client_json import read_body
    from toolcall_proxy.formats.catalogue import Catalogue
    from toolcall_proxy.prompting.prompt import build_completion_request
    from toolcall_proxy.templates.capabilities import TemplateCapabilities
    from toolcall_proxy.templates.sources import TemplateSource
    from toolcall_proxy.templates.template import JinjaTemplate

    capabilities = TemplateCapabilities(
        JinjaTemplate(TemplateSource("benchmark", template, tokens=TOKENS)), Catalogue(), "auto", "auto"
    )
    system, question, *turns = body["messages"]
    histories = ([system, question | {"content": f"{round}"}, *turns] for round in range(ROUNDS))
    requests = iter([json.dumps(body | {"messages": messages}).encode() for messages in histories])
    return lambda: msgspec.json.encode(
        build_completion_request(CHAT.read(read_body(next(requests)))[0], capabilities, "grammar").prompt
    )


def transformers(template, body):
    """Rendering alone, of a history that is already decoded."""
    from transformers.utils.chat_template_utils import render_jinja_template

    for message in body["messages"]:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return lambda: render_jinja_template(
        [body["messages"]], tools=body["tools"], chat_template=template, add_generation_prompt=True, **TOKENS
    )


def milliseconds(work):
    start = time.process_time()
    try:
        work()
    except TypeError:  # some templates want arguments as text, which transformers does not see to
        return 0
    return (time.process_time() - start) * 1000


def main(name, sizes, *paths):
    """Prints the median for each template and size. They take turns, so that a slow spell hits them alike."""
    side = {"ours": ours, "transformers": transformers}[name]
    works = {
        f"{Path(path).stem} {size}": side(Path(path).read_text(encoding="utf-8"), request(int(size)))
        for path in paths
        for size in sizes.split(",")
    }
    gc.freeze()  # as the service does
    rounds = [[*map(milliseconds, works.values())] for _ in range(ROUNDS)]
    print(json.dumps(dict(zip(works, map(statistics.median, zip(*rounds, strict=True)), strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
