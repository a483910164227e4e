"""The settings. Each is a flag, an environment variable and a config file key. Its description is the flag's help."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from toolcall_proxy.core.chat import Budget, Delivery, InterventionName, Sampling, TokenLimit
from toolcall_proxy.core.client_json import MAX_NESTING

Key = Annotated[str, Meta(min_length=1)]
Thinking = Literal["auto", "on", "off"]
Seconds = Annotated[float, Meta(ge=0)]
PASSED_ROUTES = (
    *("/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/score"),
    *("/rerank", "/tokenize", "/detokenize", "/backend/metrics"),
)


def _about(description: str, **constraints: Any) -> Meta:
    return Meta(description=description, **constraints)


class ModelSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings that each served model may have for itself."""

    backend_url: Annotated[str | None, _about("the backend's address, with or without a final /v1")] = None
    backend: Annotated[
        Literal["auto", "vllm", "llamacpp", "tgi", "sglang", "ollama", "openai"],
        _about("the engine; openai is any plain /v1/completions"),
    ] = "auto"
    backend_model: Annotated[tuple[Key, ...], _about("the backend's name for a model to serve (default: all)")] = ()
    backend_api_key: Annotated[Key | None, _about("sent to the backend; a client's key never is")] = None
    backend_extra_body: Annotated[
        dict[str, Any], _about("fields to add to each request for a generation, as a JSON object")
    ] = {}
    context_length: Annotated[
        TokenLimit | None, _about("the model's context in tokens, if the backend does not report it")
    ] = None
    chat_template: Annotated[
        str | None,
        _about(
            "a .jinja or GGUF file, a tokenizer_config.json, a model folder, a Hugging Face id, "
            "or 'backend' to have it render"
        ),
    ] = None
    tool_call_parser: Annotated[str, _about("a format's name, or auto to detect it from the template")] = "auto"
    reasoning_parser: Annotated[str, _about("other reasoning markers than the format's own; none turns them off")] = (
        "auto"
    )
    tool_call_delivery: Annotated[
        Delivery, _about("stream a call, send it once complete, or also validate it first")
    ] = "incremental"
    backend_wait: Annotated[
        Seconds | None, _about("seconds to wait for a backend that is down or loading (default: 0; 120 under /agent)")
    ] = None
    interventions: Annotated[
        tuple[Literal["mend", "resume", "budget", "loop", "nudge", "none"], ...],
        _about("those that may run, with commas: mend, resume, budget, loop, nudge; or none (default: all)"),
    ] = get_args(InterventionName)
    cache_warming: Annotated[
        Literal["auto", "on", "off"],
        _about("have the engine read the next prompt ahead; auto does so only on a recognised engine that is idle"),
    ] = "auto"
    thinking_budget: Annotated[Budget | None, _about("tokens of reasoning, where the request names no budget")] = None
    thinking: Annotated[Thinking, _about("fix thinking on or off, whatever a client sends")] = "auto"
    vision: Annotated[Literal["auto", "on", "off"], _about("whether the model reads images")] = "auto"
    reasoning_field: Annotated[
        Literal["reasoning_content", "reasoning"], _about("the chat API's field for reasoning")
    ] = "reasoning_content"
    served_model_name: Annotated[str | None, _about("the name that clients see, if not the backend's")] = None
    aliases: Annotated[tuple[str, ...], _about("a further name for the model")] = ()
    sampling: Annotated[Sampling | None, _about("default sampling options, as a JSON object")] = None
    chat_template_kwargs: Annotated[dict[str, Any], _about("default template variables, as a JSON object")] = {}

    @property
    def name(self) -> str:
        """The name that clients see, or an empty string if the settings name no single model."""
        return self.served_model_name or (self.backend_model[0] if len(self.backend_model) == 1 else "")


class Settings(ModelSettings, frozen=True, kw_only=True):
    """All the settings. The fields inherited from ModelSettings are the defaults for each entry of `models`."""

    version: int = 1
    models: tuple[ModelSettings, ...] = ()

    host: Annotated[
        str, _about("the address to listen on; beyond loopback it needs --api-key or --allow-anonymous")
    ] = "127.0.0.1"
    port: Annotated[int, _about("the port to listen on", ge=1, le=65535)] = 8090
    workers: Annotated[int, _about("processes; each uses up to one core", ge=1)] = 1
    api_key: Annotated[tuple[Key, ...], _about("a key that clients must send")] = ()
    key_labels: dict[str, str] = {}  # Maps a key to its label. A config file sets it by writing api_key as a table.
    allow_anonymous: Annotated[bool, _about("serve without a key beyond loopback, under any host name")] = False
    allowed_origins: Annotated[tuple[Key, ...], _about("an origin whose pages may call the proxy")] = ()
    pass_routes: Annotated[
        tuple[str, ...],
        _about(f"the engine's routes to pass on, with commas: {', '.join(PASSED_ROUTES)}; or all (default: none)"),
    ] = ()
    format_file: Annotated[tuple[str, ...], _about("a format file of your own, or a folder of them")] = ()
    keep_alive_interval: Annotated[float, _about("seconds of silence before an empty chunk", gt=0)] = 10

    store: Annotated[Key, _about("memory, off, the path of an SQLite file, or a redis:// or rediss:// URL")] = "memory"
    store_lifetime: Annotated[float, _about("seconds that an entry is kept after its last use", gt=0, le=1e9)] = 86_400
    store_bytes: Annotated[int, _about("the size of a store in memory or in a file", ge=1 << 20)] = 128 << 20

    log_format: Annotated[Literal["text", "json"], _about("the shape of a log line")] = "text"
    log_level: Annotated[Literal["info", "warning", "error"], _about("info logs a line for each request")] = "info"
    capture_dir: Annotated[str | None, _about("save each request and raw output in this folder, or off")] = None

    max_body_bytes: Annotated[int, _about("the largest request body", ge=1)] = 32 << 20
    max_nesting: Annotated[int, _about("the deepest nesting in a request", ge=8, le=256)] = MAX_NESTING
    max_call_characters: Annotated[int, _about("the longest call, or other text, that the parser holds", ge=1)] = (
        16 << 20
    )
    max_capture_bytes: Annotated[int, _about("the size of all captures; past it the oldest are deleted", ge=1)] = (
        1 << 30
    )
    max_streams: Annotated[int, _about("open backend streams in one worker", ge=1)] = 2048
    connect_timeout: Annotated[float, _about("seconds to connect to a backend", gt=0)] = 5
    backend_timeout: Annotated[float, _about("seconds that a backend may stay silent", gt=0)] = 600
    client_timeout: Annotated[float, _about("seconds that a client may stop sending or reading", gt=0)] = 60
    drain_timeout: Annotated[float, _about("seconds for open streams to finish after SIGTERM", ge=0)] = 25
