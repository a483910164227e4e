"""CPU time to build the prompt of a request with many tools, which should grow in proportion to their number.

python -m benchmarks.tools COUNT[,COUNT] TEMPLATE...
"""

import gc
import json
import statistics
import sys
from functools import partial
from pathlib import Path

from benchmarks.history import TOKENS, milliseconds
from toolcall_proxy.apis.chat.reader import CHAT
from toolcall_proxy.core.client_json import read_body
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.prompting.prompt import build_completion_request
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.sources import TemplateSource
from toolcall_proxy.templates.template import JinjaTemplate

ROUNDS = 5


def tool(number):
    """Many templates would hide a union and a reference, so the proxy has to rewrite this schema for them."""
    text = {"type": "string", "description": "What this option changes, and how."}
    place = {"type": "object", "properties": {"path": text, "mode": text | {"enum": ["read", "write"]}}}
    properties = {"query": text, "place": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]}}
    schema = {"type": "object", "properties": properties, "required": ["query"], "$defs": {"Place": place}}
    return {"function": {"name": f"tool_{number}", "description": "Does one job. " * 10, "parameters": schema}}


def build_prompt(capabilities, body):
    build_completion_request(CHAT.read(read_body(body))[0], capabilities, "grammar")


def main(counts, *paths):
    """The first request probes each tool. Later requests bring the same tools, as those of a conversation do."""
    for path in map(Path, paths):
        source = TemplateSource("benchmark", path.read_text(encoding="utf-8"), tokens=TOKENS)
        for count in map(int, counts.split(",")):
            capabilities = TemplateCapabilities(JinjaTemplate(source), Catalogue(), "auto", "auto")
            body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [*map(tool, range(count))]}
            work = partial(build_prompt, capabilities, json.dumps(body).encode())
            gc.freeze()  # The service does so too.
            first, *later = (milliseconds(work) for _ in range(1 + ROUNDS))
            print(f"{path.stem}, {count} tools: first request {first:.0f} ms, later {statistics.median(later):.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
