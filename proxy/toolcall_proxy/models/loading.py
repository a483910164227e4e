"""Loading a model: from its settings and its backend to a snapshot that can render prompts.

The steps are `check_settings`, `connect`, `find_template` and `load`, in that order. Only the first needs no backend.
"""

import asyncio
import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from toolcall_proxy.backends.base import Backend, BackendInfo, ModelCard
from toolcall_proxy.backends.http import Http
from toolcall_proxy.core.chat import Chat, Effort
from toolcall_proxy.core.client_json import Json
from toolcall_proxy.core.errors import RequestError, SetupError
from toolcall_proxy.formats.catalogue import Catalogue
from toolcall_proxy.library.model import template_warnings
from toolcall_proxy.library.prompt import Prompt
from toolcall_proxy.prompting.prompt import build_completion_request
from toolcall_proxy.settings import ModelSettings, Thinking
from toolcall_proxy.templates import gguf_header, sources
from toolcall_proxy.templates.capabilities import TemplateCapabilities
from toolcall_proxy.templates.sources import TemplateSource
from toolcall_proxy.templates.template import JinjaTemplate, Template, TemplateError
from toolcall_proxy.templates.traits import VisionSupport, vision_support

log = logging.getLogger(__name__)

# The proxy sets these fields of a backend request itself, so `backend_extra_body` must not.
_RESERVED_FIELDS = ("model", "prompt", "inputs", "stream", "stop", "n", "max_tokens")
_GGUF_HEADER_BYTES = 50_000_000  # The header of a vocabulary of 100,000 tokens takes under 4 MB.


@dataclass(frozen=True)
class ReadyModel:
    """A frozen snapshot of a served model: its backend and its template. A request keeps the one it began with."""

    backend: Backend
    capabilities: TemplateCapabilities
    vision: VisionSupport | None  # How images are written into a prompt, or None if they cannot reach the model.
    image_obstacle: str  # Why images cannot reach the model, although it supports them.
    sampling_defaults: Json  # From the model's generation_config.json.
    thinking: Thinking  # The setting of that name.

    @property
    def supports_images(self) -> bool:
        return self.vision is not None

    def resolve(self, chat: Chat, adapter: str | None = None) -> Chat:
        """Return the request with everything that depends on the loaded model filled in.

        That is the LoRA adapter, the sampling defaults that the backend would not apply by itself, the fields that
        only this engine supports, and a fixed thinking mode.
        """
        has_images = self.supports_images and any(
            attachment.kind == "image" for message in chat.messages for attachment in message.attachments
        )
        defaults = {} if self.backend.applies_defaults(images=has_images) else self.sampling_defaults
        engine_fields = self.backend.select_fields(chat.other_fields)
        sampling = defaults | self.backend.info.sampling | chat.sampling | engine_fields
        chat = structs.replace(chat, sampling=sampling, adapter=adapter)
        return _with_thinking_mode(chat, self.thinking, self.capabilities)

    def render(self, chat: Chat) -> Prompt:
        """Render a resolved request. Raises RequestError if it needs an option that the backend lacks."""
        completion = build_completion_request(chat, self.capabilities, self.backend.support, self.vision)
        self.backend.check(completion)
        return Prompt(chat, self.capabilities, structs.replace(completion, adapter=chat.adapter), self.vision)

    def warnings(self) -> list[str]:
        """Return the problems with this template and backend that do not prevent their use."""
        backend, capabilities = self.backend, self.capabilities
        found = template_warnings(capabilities)
        drops_tokens = backend.info.drops_special_tokens and backend.extra_body.get("skip_special_tokens") is not False
        if drops_tokens and (capabilities.thinks or not capabilities.describes_tools):
            found.append(
                f"this {backend.name} backend cannot be asked to keep special tokens, "
                f"so calls and reasoning are lost if the markers of {capabilities.format.name} are such tokens"
            )
        return found


class BackendTemplate:
    """A chat template that the backend applies, for a model that has no Jinja template.

    Create it on the event loop. `render` blocks until the backend answers, so call it from another thread.
    """

    remote = True

    def __init__(self, backend: Backend) -> None:
        self.source = TemplateSource("rendered by the backend").completed_by(backend.info.source)
        self._backend = backend
        self._loop = asyncio.get_running_loop()

    def render(self, messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        variables = dict(variables)
        body: Json = {"model": self._backend.card.id, "messages": messages}
        body |= {"add_generation_prompt": variables.pop("add_generation_prompt"), "chat_template_kwargs": variables}
        if tools:
            body["tools"] = tools
        try:
            return asyncio.run_coroutine_threadsafe(self._backend.render(body), self._loop).result()
        except RequestError as error:
            # llama.cpp answers with a 500 when the template raises an exception.
            if error.status == 400 or error.code == "backend_error":
                raise TemplateError(error.message) from error
            raise


def check_settings(settings: ModelSettings, catalogue: Catalogue) -> TemplateSource | None:
    """Raise SetupError for every mistake that can be found without the backend.

    Return the template that the setting `chat_template` names, if it names one, so that it is read only once.
    """
    if reserved := sorted(settings.backend_extra_body.keys() & _RESERVED_FIELDS):
        raise SetupError(f"backend_extra_body: the proxy sets {reserved[0]} itself; take it out")
    if settings.tool_call_parser.lower() != "auto":
        catalogue.find(settings.tool_call_parser)
    catalogue.with_reasoning(catalogue.formats[0], settings.reasoning_parser)
    if settings.chat_template is None or settings.chat_template == "backend":
        return None
    source = sources.load(settings.chat_template)
    probe_offline(settings, catalogue, source)
    return source


def probe_offline(
    settings: ModelSettings, catalogue: Catalogue, source: TemplateSource
) -> tuple[TemplateCapabilities, VisionSupport | None]:
    """Probe a template without a backend. Images are then supported only if the setting `vision` is on."""
    template = JinjaTemplate(source)
    vision = vision_support(template, Backend.image_types) if settings.vision == "on" else None
    return _probe(settings, catalogue, template, vision), vision


def render_offline(settings: ModelSettings, catalogue: Catalogue, source: TemplateSource, chat: Chat) -> Prompt:
    """Render a request without a backend, as for an engine that takes a grammar."""
    capabilities, vision = probe_offline(settings, catalogue, source)
    chat = _with_thinking_mode(chat, settings.thinking, capabilities)
    return Prompt(chat, capabilities, build_completion_request(chat, capabilities, "grammar", vision))


async def connect(
    settings: ModelSettings, engine: type[Backend], http: Http, card: ModelCard, *, wake: bool
) -> Backend:
    """Inspect the model. If the backend has not loaded it, `wake` chooses between loading it and raising Asleep."""
    backend = await engine.connect(http, card, wake=wake)
    return with_info(settings, replace(backend, extra_body=settings.backend_extra_body), backend.info)


def with_info(settings: ModelSettings, backend: Backend, info: BackendInfo) -> Backend:
    """Return the backend with new info. The setting `context_length` overrides the length that it reports."""
    return replace(backend, info=structs.replace(info, context=settings.context_length or info.context))


async def find_template(settings: ModelSettings, backend: Backend, named: TemplateSource | None) -> Template:
    """Choose the first of these that exists: the `named` template, the backend's, or the one in the model's files.

    If there is none, the backend is asked to render each prompt.
    """
    info, reason = backend.info, ""
    offered = info.source
    # A remote backend's path means nothing here, and must not choose which local file is opened.
    has_gguf = backend.http.on_loopback and gguf_header.is_gguf(Path(info.gguf_file))
    if has_gguf and (named.lacks_eos if named else not settings.chat_template):
        header = await asyncio.to_thread(sources.from_gguf, Path(info.gguf_file))
        offered = offered.completed_by(header) if offered and not header.text else header
    source = named or (None if settings.chat_template else offered)
    source = source.completed_by(offered) if source and source.text else None
    needs_files = source.lacks_eos if source else not settings.chat_template
    if needs_files and _has_files(info.hub_id):
        try:
            found = await asyncio.to_thread(sources.load, info.hub_id, info.revision)
            source = source.completed_by(found) if source else found.completed_by(info.source)
        except sources.HubOutage:  # Going on without the files would leave their special tokens unescaped.
            raise
        except SetupError as error:
            log.info("the model's own files are not used: %s", error)
            reason = f" ({error})"
    if source:
        return JinjaTemplate(source)
    if info.gguf_file and not settings.chat_template:
        raise SetupError(_gguf_remedy(backend, reachable=has_gguf))
    if not backend.renders:
        raise SetupError(
            f"the {backend.name} backend neither offers nor applies a chat template{reason}; set --chat-template"
        )
    if not backend.renders_tools and not settings.chat_template:
        raise SetupError(
            f"no chat template was found{reason}, and the {backend.name} backend cannot render tools with its own; "
            "set --chat-template"
        )
    return BackendTemplate(backend)


async def load(
    settings: ModelSettings,
    catalogue: Catalogue,
    backend: Backend,
    template: Template,
    previous: ReadyModel | None = None,
) -> ReadyModel:
    """Probe the template, and return the snapshot.

    If the backend still serves the same model as in `previous`, the same capabilities object is kept. By that
    object, an open request knows that it may go on after the backend has restarted.
    """
    backend = replace(backend, template=template.source)
    if settings.sampling and (option := backend.unsupported_option(settings.sampling.options())):
        raise SetupError(f"sampling: the {backend.name} backend has no option {option}; take it out")
    if previous and _identity(previous.backend) == _identity(backend):
        defaults = await asyncio.to_thread(_sampling_defaults, settings, backend)
        return replace(previous, backend=backend, sampling_defaults=defaults)
    return await asyncio.to_thread(_new_snapshot, settings, catalogue, backend, template)


def _new_snapshot(settings: ModelSettings, catalogue: Catalogue, backend: Backend, template: Template) -> ReadyModel:
    vision, image_obstacle = _find_vision(settings, backend, template)
    capabilities = _probe(settings, catalogue, template, vision, backend.reserved_strings)
    defaults = _sampling_defaults(settings, backend)
    return ReadyModel(backend, capabilities, vision, image_obstacle, defaults, settings.thinking)


def _probe(
    settings: ModelSettings,
    catalogue: Catalogue,
    template: Template,
    vision: VisionSupport | None,
    reserved_strings: tuple[str, ...] = (),
) -> TemplateCapabilities:
    reserved_strings += vision.tokens if vision else ()
    return TemplateCapabilities(
        template, catalogue, settings.tool_call_parser, settings.reasoning_parser, reserved_strings
    )


def _find_vision(settings: ModelSettings, backend: Backend, template: Template) -> tuple[VisionSupport | None, str]:
    """Return how images reach the model. If they cannot, although the model supports them, the string says why."""
    if settings.vision == "off" or (settings.vision == "auto" and not backend.info.supports_images):
        return None, ""
    if not backend.image_types:
        return None, f"the {backend.name} backend takes only text"
    if settings.vision == "auto" and backend.info.image_obstacle:
        return None, backend.info.image_obstacle
    vision = vision_support(template, backend.image_types)
    if backend.needs_placeholder and not vision.placeholder:
        return None, "the template writes no placeholder for one; give --chat-template the model's own"
    return vision, ""


def _sampling_defaults(settings: ModelSettings, backend: Backend) -> Json:
    """Read the defaults in the model's generation_config.json, if the backend would ignore them."""
    info, found = backend.info, None
    if not backend.applies_defaults(images=info.supports_images or settings.vision == "on"):
        try:
            if settings.chat_template and settings.chat_template != "backend":
                found = sources.sampling_defaults(settings.chat_template)
            if found is None and _has_files(info.hub_id):
                found = sources.sampling_defaults(info.hub_id, info.revision)
        except SetupError as error:
            log.warning("the model's sampling defaults are unknown, so set --sampling: %s", error)
    supported = backend.options.keys() & backend.model_defaults
    return {name: value for name, value in (found or {}).items() if name in supported}


def _with_thinking_mode(chat: Chat, thinking: Thinking, capabilities: TemplateCapabilities) -> Chat:
    """If the setting fixes thinking on or off, override the request's effort and its template variables for it."""
    if thinking == "auto":
        return chat
    effort: Effort = "none"
    if thinking == "on":
        effort = "medium" if chat.effort is None or chat.effort == "none" else chat.effort
    switches = capabilities.efforts[effort]
    variables = {name: value for name, value in chat.template_variables.items() if name not in switches}
    return structs.replace(chat, effort=effort, template_variables=variables)


def _gguf_remedy(backend: Backend, *, reachable: bool) -> str:
    """Say how to serve a model whose template could not be taken from its GGUF file."""
    flags = f"--backend-model {shlex.quote(backend.card.id)} --chat-template"
    if reachable:
        return f"its GGUF file holds no chat template; serve it with `{flags} ID`, where ID is its Hugging Face id"
    return (
        "its chat template is in a GGUF file that the proxy cannot open. Copy the file's header on the backend's "
        f"machine, with `head -c {_GGUF_HEADER_BYTES} {shlex.quote(backend.info.gguf_file)} > header.gguf` "
        f"(under sudo or docker exec if need be), and serve with `{flags} header.gguf`"
    )


def _has_files(hub_id: str) -> bool:
    """Whether this is a Hugging Face id or a local folder, from which the model's files can be read."""
    return sources.is_hub_id(hub_id) or (Path(hub_id).is_absolute() and Path(hub_id).is_dir())


def _identity(backend: Backend) -> object:
    """Return the parts of a backend on which the template's capabilities and the support for images depend."""
    return backend.name, backend.card.id, backend.template, backend.info.supports_images, backend.info.image_obstacle
