"""Runs schemathesis against the proxy's /openapi.json, with the scripted backend. Any status 500 is a failure."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import httpx

from examples.local import processes
from tests.support.backend import FakeBackend
from tests.support.proxy import call

# More than this share of the second pass's requests must reach the backend. The first pass is not counted, since it
# sends an invalid request for each rule of each field.
_LEAST_SHARE = 0.6
_ANSWERS = ("Fine.", f"<think>Hm.</think>Looking.{call()}", '{"city": "Oslo"}', call()[:-20], call() + call("Rome"))


def _narrowed(description: dict) -> dict:
    """Add some rules that only the proxy's code knows to the description, since random text almost never meets them."""
    schemas = description["components"]["schemas"]

    def require(schema: str, field: str, *values: object) -> None:
        schemas[schema]["required"] = sorted({*schemas[schema].get("required", ()), field})
        if values:
            schemas[schema]["properties"][field] = {"enum": values}

    for request in ("ChatRequest", "MessagesRequest"):
        schemas[request]["properties"]["messages"]["minItems"] = 1
    for request in ("ChatRequest", "MessagesRequest", "ResponsesRequest"):
        require(request, "stream", True, False)
        require(request, "tools")  # Without tools, the backend's calls would be read as plain text.
        tools = schemas[request]["properties"]["tools"]
        tools["anyOf"] = [option | {"minItems": 1} for option in tools["anyOf"] if option["type"] == "array"]
    require("ChatRequest", "logprobs", True)
    require("ChatTool", "type", "function")
    require("ChatTool", "function")
    schemas["ChatTool"]["properties"]["function"] = {"$ref": "#/components/schemas/Function"}
    require("Part", "type", "text", "refusal")
    require("Block", "type", "text")
    require("Item", "type", "message", "reasoning", "function_call", "function_call_output", "custom_tool_call")
    require("Item", "role", "system", "user", "assistant")
    require("ResponsesTool", "type", "function", "custom", "namespace")
    for named in ("Function", "AnthropicTool", "AnthropicToolChoice", "ResponsesTool", "ResponsesToolChoice", "Item"):
        require(named, "name", "weather")  # the tool that the backend calls
    return description


def _schemathesis(description: dict, url: str, *flags: object) -> int:
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", url, *flags]
    command += ["--checks", "no_status_500", "--suppress-health-check", "all", "--generation-database", "none"]
    command += ["--request-timeout", 30, "--warnings", "off"]
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("api_hooks.py"))}
    with tempfile.TemporaryDirectory() as folder:  # schemathesis leaves caches in its working directory.
        Path(folder, "openapi.json").write_text(json.dumps(description))
        return subprocess.run([*map(str, command)], env=os.environ | hooks, cwd=folder).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=150, help="for each route, in each of the two passes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("aiohttp.server").disabled = True  # The backend logs a traceback when the proxy hangs up.
    with FakeBackend() as backend, processes.proxy("--backend-url", backend.url, "--log-format", "json") as server:
        backend.say(*_ANSWERS * (10 * options.examples))
        description = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()
        flags = server.url, "--max-examples", options.examples, "--seed", options.seed
        # First valid and invalid requests by the description as it is served, then valid ones that get further.
        failed = _schemathesis(description, *flags)
        first_pass = len(server.log.splitlines())
        valid_only = "--mode", "positive", "--phases", "fuzzing", "--include-method", "POST"
        failed |= _schemathesis(_narrowed(description), *flags, *valid_only)
        lines = [json.loads(line) for line in server.log.splitlines()]
        generated = {headers.get("X-Request-Id") for headers in backend.headers}
    requests = [line for line in lines if line["message"] == "request"]
    valid = [line for line in lines[first_pass:] if line["message"] == "request"]
    reached = sum(line["id"] in generated or line["outcome"] == "counted" for line in valid)
    # The log also shows a bug that struck after a stream had begun with status 200.
    errors = [line for line in lines if line["level"] == "ERROR"]
    for (status, outcome), count in sorted(Counter((line["status"], line["outcome"]) for line in requests).items()):
        print(f"{status} {outcome:28}{count:7,}")
    print(f"{len(requests):,} requests to the POST routes; {len(errors)} errors logged")
    print(f"Of {len(valid):,} in the second pass, {reached:,} reached the backend")
    for line in errors[:5]:
        print(line.get("exception", line["message"]))
    too_few = reached <= _LEAST_SHARE * len(valid)
    if too_few:
        print(f"No more than {_LEAST_SHARE:.0%} reached the backend")
    return bool(failed or errors or too_few)


if __name__ == "__main__":
    sys.exit(main())
