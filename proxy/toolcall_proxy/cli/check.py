"""The command `check`, which tests each model step by step, from its settings to a real tool call."""

import asyncio
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Literal, NamedTuple

from toolcall_proxy import config
from toolcall_proxy.cli.terminal import Progress, explain, print_json, print_row
from toolcall_proxy.core.answers import fold
from toolcall_proxy.core.chat import Chat, Message, Tool
from toolcall_proxy.core.cpu_budget import RenderPool
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.core.events import Event
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.generation.actions import RequestStats, Transcript
from toolcall_proxy.generation.request import RequestRunner
from toolcall_proxy.models import loading
from toolcall_proxy.models.served import ServedBackend, ServedModel
from toolcall_proxy.prompting.rendering import hidden_schema_kinds
from toolcall_proxy.settings import ModelSettings, Settings

_TOOL = Tool(
    "get_weather",
    "Get the current weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
_MAX_TOKENS = 2048
_MAX_ANSWER_TOKENS = 200  # Outside reasoning. The call takes about 25, so a model that writes more is rambling.
_MAX_MODELS = 10  # Each check loads a model and generates, and a hosted API may list hundreds.


class Step(NamedTuple):
    step: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def run(flags: Namespace) -> int:
    settings = config.load(vars(flags))
    steps = asyncio.run(_check_all(settings, live=not flags.json))
    passed = all(step.status != "failed" for step in steps)
    if flags.json:
        print_json({"ok": passed, "steps": [step._asdict() for step in steps]})
    return 0 if passed else 1


async def _check_all(settings: Settings, *, live: bool) -> list[Step]:
    steps, catalogue = [], Catalogue(settings.format_file)
    for model in settings.models:
        async for step in _check(model, settings, catalogue):
            steps.append(step)
            if live:
                print_row(f"{step.status:8}{step.step}", step.detail, 18)
    return steps


async def _check(settings: ModelSettings, server: Settings, catalogue: Catalogue) -> AsyncIterator[Step]:
    """Yield the result of each step for each model of one backend."""
    step, host = "settings", None
    try:
        host = ServedBackend(settings, server, catalogue, RenderPool())
        step = "backend"
        await host.read_list()
        if len(host.models) > _MAX_MODELS and not settings.backend_model:
            raise SetupError(f"it lists {len(host.models)} models; choose those to check with --backend-model")
        for name in settings.backend_model:
            if not host.listing.find(name):
                yield Step(step, "failed", f"the backend has no model {name!r}")
        for model in host.models:
            async for result in _check_model(model, server):
                yield result
    except (SetupError, RequestError) as error:
        yield Step(step, "failed", explain(error))
    finally:
        if host:
            await host.http.close()


async def _check_model(model: ServedModel, server: Settings) -> AsyncIterator[Step]:
    """Yield the result of each step for one model, and stop at the first failure."""
    step, settings, catalogue = "backend", model.settings, model.host.catalogue
    assert model.card
    try:
        backend = await loading.connect(settings, model.engine, model.http, model.card, wake=True)
        context = f", context {backend.info.context} tokens" if backend.info.context else ""
        images = ", supports images" if backend.info.supports_images else ", text only"
        yield Step(step, "ok", f"{backend.name} at {model.http.address}, model {backend.card.id}{context}{images}")
        step = "template"
        template = await loading.find_template(settings, backend, model.host.named_template)
        yield Step(step, "ok", template.source.origin)
        step = "format"
        loaded = await loading.load(settings, catalogue, backend, template)
        model.adopt(loaded)
        yield Step(step, "ok", f"{loaded.capabilities.format.name} ({loaded.capabilities.choice.reason})")
        for warning in loaded.warnings():
            yield Step(step, "warning", warning)
        step, chat = "schemas", model.with_defaults(Chat(messages=[Message("user")]))
        if kinds := await asyncio.to_thread(hidden_schema_kinds, loaded.capabilities, chat):
            remedy = "The proxy rewrites such tools, so that the model sees every field and enum value."
            yield Step(step, "ok", f"the template alone would hide or refuse: {', '.join(kinds)}.\n{remedy}")
        if loaded.image_obstacle:
            yield Step("images", "warning", f"they cannot reach the model: {loaded.image_obstacle}")
        elif loaded.supports_images or backend.info.supports_images:
            detail = "they reach the model" if loaded.supports_images else "left out, as --vision says"
            yield Step("images", "ok", detail)
        step = "call"
        yield await _call(model, server)
    except (SetupError, RequestError) as error:
        yield Step(step, "failed", (f"{model.name}: " if model.host.others else "") + explain(error))


async def _call(model: ServedModel, server: Settings) -> Step:
    """Ask a question that needs a tool, and explain what went wrong if the model makes no call."""
    question = [Message("user", "What is the weather in Paris?")]
    chat = model.with_defaults(
        Chat(model=model.name, messages=question, tools=[_TOOL], sampling={"temperature": 0, "max_tokens": _MAX_TOKENS})
    )
    stats = RequestStats("check")
    runner = RequestRunner(model, chat, stats, wait=0, max_held=server.max_call_characters, large=False)
    await runner.prepare()
    answer = fold(await _generate(runner))
    if answer.calls:
        repairs = f" (repairs: {', '.join(stats.repairs)})" if stats.repairs else ""
        return Step("call", "ok", f"{answer.calls[0].name} {answer.calls[0].arguments}{repairs}")
    raw, rambled = stats.turns[0].raw, _rambles(stats.turns[0])
    if answer.finish.reason == "length" and answer.reasoning and not answer.content:
        remedy = "It was still reasoning at the length limit; try --thinking off, or a --thinking-budget."
    elif rambled:
        remedy = (
            f"It was stopped after {_MAX_ANSWER_TOKENS} tokens. If that text is reasoning, set --reasoning-parser.\n"
            "If it holds a call, --tool-call-parser is wrong. Otherwise the model may be too weak to call tools."
        )
    elif _TOOL.name in raw:
        remedy = "If that is a call, --tool-call-parser is wrong, or the backend dropped its special tokens."
    else:
        remedy = 'The model may be too weak to call tools unaided; tool_choice: "required" forces a call.'
    shown = raw[:600] if rambled and not answer.reasoning else raw[-600:]
    return Step("call", "failed", f"the model made no call. It wrote: {shown!r}\n{remedy}")


async def _generate(runner: RequestRunner) -> list[Event]:
    """Run the request while showing its progress, and stop the engine if the model rambles."""
    events: list[Event] = []
    with Progress() as progress:
        progress.show(step := "waiting for the model to call a tool")
        async with aclosing(runner.run()) as source:
            async for _, batch in source:
                events += batch
                progress.show(step, runner.stats.turns[0].tokens)
                if _rambles(runner.stats.turns[0]):
                    break
    return events


def _rambles(turn: Transcript) -> bool:
    return sum(generation.streamed_tokens - generation.reasoning_tokens for generation in turn) > _MAX_ANSWER_TOKENS
