"""Builds the configuration that each coding agent needs to use the proxy. `make test-agents` runs them with it."""

import json
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from toolcall_proxy.agents.interruptions import CUT_NOTE, MAX_CUTS
from toolcall_proxy.core.client_json import Json

_PROVIDER = "toolcall-proxy"
# Configuration files name this variable instead of containing the API key, because some agents would expand the key or
# even run it as a command.
_KEY_VARIABLE = "TOOLCALL_PROXY_KEY"
_MAX_OUTPUT = 32_000
_CLAUDE_MIN_CONTEXT = 49_152
# A model in Codex's catalogue must supply its own system prompt.
_CODEX_INSTRUCTIONS = """\
You are a coding agent. You work in the user's project, through the tools that you are given.

- Keep going until the task is done. Ask only when you cannot go on without an answer.
- Read the code before you change it, and follow its style and any AGENTS.md. Search with rg.
- Edit files with apply_patch. Make the smallest change that solves the problem at its root.
- Run the relevant tests or build afterwards, and fix what you broke.
- Never undo changes that are not yours. Do not commit, or run a destructive command, unless asked.
- End with a short account of what you changed, what you checked and what is left.
"""
# pi ends its task when an answer hits the length limit. This extension makes it continue.
_PI_EXTENSION = f"""\
export default function (pi) {{
  let cuts = 0;
  pi.on("message_end", ({{ message }}) => {{
    if (message.role !== "assistant") return;
    cuts = message.stopReason === "length" ? cuts + 1 : 0;
    const note = {{ customType: "cut", display: true, content: "{CUT_NOTE}" }};
    if (cuts > 0 && cuts <= {MAX_CUTS}) pi.sendMessage(note, {{ deliverAs: "steer" }});
  }});
}}
"""


class Target(NamedTuple):
    """The proxy and the model that an agent is to use."""

    url: str  # This ends with /agent.
    model: str
    context: int | None
    images: bool
    key: str | None

    @property
    def modalities(self) -> list[str]:
        return ["text", "image"] if self.images else ["text"]

    @property
    def output(self) -> int:
        """The token limit of one answer. Agents keep this much of the context free."""
        return min(self.context // 4, _MAX_OUTPUT) if self.context else _MAX_OUTPUT

    @property
    def environment(self) -> dict[str, str]:
        return {_KEY_VARIABLE: self.key} if self.key else {}


class Setup(Struct):
    """The command that starts an agent, the files and environment that it needs, and notes for the user."""

    command: list[str]
    files: dict[str, str] = {}
    environment: dict[str, str] = {}
    notes: list[str] = []


def _codex(target: Target) -> Setup:
    model = {
        "slug": target.model,
        "display_name": target.model,
        "description": f"Served by {_PROVIDER}",
        "context_window": target.context,
        "input_modalities": target.modalities,
        "supported_reasoning_levels": [],
        "shell_type": "unified_exec",
        "apply_patch_tool_type": "freeform",
        "supports_search_tool": True,
        "truncation_policy": {"mode": "tokens", "limit": min(10_000, target.output // 2)},
        "visibility": "list",
        "supported_in_api": True,
        "priority": 1,
        "support_verbosity": False,
        "experimental_supported_tools": [],
        "base_instructions": _CODEX_INSTRUCTIONS,
    }
    settings = _toml(
        model=target.model,
        model_provider=_PROVIDER,
        model_catalog_json=f"{_PROVIDER}.json",
        show_raw_agent_reasoning=True,
        web_search="disabled",
    )
    key = {"env_key": _KEY_VARIABLE} if target.key else {}
    provider = _toml(name=_PROVIDER, base_url=f"{target.url}/v1", wire_api="responses", **key)
    files = {
        "~/.codex/config.toml": f"{settings}\n[model_providers.{_PROVIDER}]\n{provider}",
        f"~/.codex/{_PROVIDER}.json": _json({"models": [model]}),
    }
    return Setup(["codex"], files, target.environment)


def _claude(target: Target) -> Setup:
    environment = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key or "unused",
        "ANTHROPIC_MODEL": target.model,
        # Subagents and side requests ask for a model by these size names.
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": target.model for size in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output),
        "ENABLE_TOOL_SEARCH": "true",
    }
    setup = Setup(["claude"], environment=environment)
    if target.context:
        environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(target.context)
        if target.context < _CLAUDE_MIN_CONTEXT:
            setup.notes.append(f"Claude Code needs {_CLAUDE_MIN_CONTEXT:,} tokens; with fewer it keeps compacting.")
    return setup


def _opencode(target: Target) -> Setup:
    model: Json = {
        "modalities": {"input": target.modalities, "output": ["text"]},
        "options": {"interruptions": {"context_window": target.context}},  # opencode sends these with each request.
    }
    if target.context:
        model["limit"] = {"context": target.context, "output": target.output}
    options = {"baseURL": f"{target.url}/v1"} | ({"apiKey": f"{{env:{_KEY_VARIABLE}}}"} if target.key else {})
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {target.model: model}}
    # With other providers enabled, side requests may go to a hosted model.
    settings = {
        "model": f"{_PROVIDER}/{target.model}",
        "enabled_providers": [_PROVIDER],
        "provider": {_PROVIDER: provider},
    }
    return Setup(["opencode"], {"~/.config/opencode/opencode.json": _json(settings)}, target.environment)


def _qwen(target: Target) -> Setup:
    generation: Json = {"modalities": {"image": target.images}}
    if target.context:
        generation["contextWindowSize"] = target.context
    settings = {"security": {"auth": {"selectedType": "openai"}}, "model": {"generationConfig": generation}}
    environment = {
        "OPENAI_BASE_URL": f"{target.url}/v1",
        "OPENAI_API_KEY": target.key or "unused",
        "OPENAI_MODEL": target.model,
    }
    return Setup(["qwen"], {"~/.qwen/settings.json": _json(settings)}, environment)


def _pi(target: Target) -> Setup:
    model = {"id": target.model, "reasoning": True, "input": target.modalities, "maxTokens": target.output}
    settings: Json = {"defaultProvider": _PROVIDER, "defaultModel": target.model}
    if target.context:
        model["contextWindow"] = target.context
        # pi's defaults are fixed token counts, which leave no room in a small context.
        settings["compaction"] = {"reserveTokens": target.output, "keepRecentTokens": target.output // 2}
    provider = {
        "baseUrl": f"{target.url}/v1",
        "api": "openai-completions",
        "apiKey": _KEY_VARIABLE if target.key else "unused",
        "models": [model],
    }
    files = {
        "~/.pi/agent/models.json": _json({"providers": {_PROVIDER: provider}}),
        "~/.pi/agent/settings.json": _json(settings),
        f"~/.pi/agent/extensions/{_PROVIDER}.ts": _PI_EXTENSION,
    }
    return Setup(["pi"], files, target.environment)


def _json(value: Json) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def _toml(**values: str | bool) -> str:
    """Write TOML assignments. TOML spells printable strings and booleans as JSON does."""
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())


AGENTS: dict[str, Callable[[Target], Setup]] = {
    "codex": _codex,
    "claude": _claude,
    "opencode": _opencode,
    "qwen": _qwen,
    "pi": _pi,
}
