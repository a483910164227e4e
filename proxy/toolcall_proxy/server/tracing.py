"""OpenTelemetry spans: one for a request, with a child for each generation. No span holds a prompt or an output.

This module needs the `otel` extra, so it is imported only if spans are to be exported. The names of attributes follow
the semantic conventions for HTTP and for GenAI.
"""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from starlette.requests import Request

from toolcall_proxy import __version__
from toolcall_proxy.backends.base import Backend
from toolcall_proxy.core.completion import CompletionRequest, Delta
from toolcall_proxy.core.events import Usage
from toolcall_proxy.generation.actions import Generation, RequestStats
from toolcall_proxy.generation.loop import DeltaStream

_NAME = "toolcall-proxy"
_PROTOCOLS = {"http/protobuf": "http", "grpc": "grpc"}
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
# The fields of the log line that the request's span carries too, and their names there.
_LOG_FIELDS = {
    "status": "http.response.status_code",
    "model": "gen_ai.request.model",
    "response_id": "gen_ai.response.id",
    "id": "toolcall_proxy.request_id",
    **{name: f"toolcall_proxy.{name}" for name in ("key", "outcome", "calls", "interventions", "repairs")},
}


class Tracer:
    """Starts and exports spans. The SDK itself reads the variables for the endpoint, the sampler and so on."""

    def __init__(self, exporter: str) -> None:
        ours = Resource.create({"service.name": _NAME, "service.version": __version__})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(exporter)))
        self._tracer = self._provider.get_tracer(_NAME, __version__)

    def begin(self, request: Request, trace_headers: Mapping[str, str]) -> "RequestSpan":
        return RequestSpan(self._tracer, request, trace_headers)

    def close(self) -> None:
        """Export the spans that are still queued. This blocks."""
        self._provider.shutdown()


class RequestSpan:
    """The span of one request, which also owns the spans of its generations."""

    def __init__(self, tracer: trace.Tracer, request: Request, trace_headers: Mapping[str, str]) -> None:
        self._tracer = tracer
        self._generations: dict[int, _GenerationSpan] = {}
        self._adapter: str | None = None
        route = path = request.scope["path"]
        for name, value in request.path_params.items():  # Turn /v1/responses/resp_1 into /v1/responses/{id}.
            route = f"{{{name}}}".join(route.rsplit(value, 1)) if value else route
        attributes = {
            "http.request.method": request.method,
            "http.route": route,
            "url.path": path,
            "url.scheme": request.scope["scheme"],
        }
        parent = propagate.extract({**request.headers, **trace_headers})
        self._span = tracer.start_span(f"{request.method} {route}", parent, SpanKind.SERVER, attributes)

    def headers(self, span: Span | None = None) -> Mapping[str, str]:
        """The headers that make the engine's span a child of `span`, which by default is the request's span."""
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(span or self._span))
        return headers

    async def open(
        self, generation: Generation, backend: Backend, completion: CompletionRequest, headers: Mapping[str, str]
    ) -> DeltaStream:
        """Open the generation's stream inside a child span. All attempts to reach the backend share that span."""
        if not (child := self._generations.get(id(generation))):
            self._adapter, model = completion.adapter, completion.adapter or backend.card.id
            attributes = {
                "gen_ai.operation.name": "text_completion",
                "gen_ai.provider.name": backend.name,
                "gen_ai.request.model": model,
                **{
                    f"gen_ai.request.{name}": completion.sampling[name]
                    for name in _SAMPLING
                    if name in completion.sampling
                },
            }
            name, parent = f"text_completion {model}", trace.set_span_in_context(self._span)
            span = self._tracer.start_span(name, parent, SpanKind.CLIENT, attributes)
            child = self._generations[id(generation)] = _GenerationSpan(span, generation)
        try:
            child.stream = await backend.open(completion, {**headers, **self.headers(child.span)})
        finally:
            child.closed_at = None if child.stream else time.time_ns()
        return child

    def end(self, log_fields: Mapping[str, Any], stats: RequestStats) -> None:
        for child in self._generations.values():
            child.end()
        attributes = {name: log_fields.get(field) for field, name in _LOG_FIELDS.items()}
        if self._adapter:  # The log and the metrics name the base model.
            attributes["gen_ai.request.model"] = self._adapter
        if stats.turns:
            # Collectors add up `gen_ai.usage` over a trace, and the children already report it.
            attributes |= _usage("toolcall_proxy", stats.usage) | {
                "gen_ai.operation.name": "chat",
                "gen_ai.response.finish_reasons": stats.finish and [stats.finish],
            }
        _end(self._span, attributes, log_fields["outcome"] if log_fields["status"] >= 500 else None)


@dataclass
class _GenerationSpan:
    """Wraps a generation's stream, to note the time at which the stream is closed.

    The span is ended later, backdated to that time, since it is not yet known whether the generation helped.
    """

    span: Span
    generation: Generation
    stream: DeltaStream | None = None
    closed_at: int | None = None

    async def read(self) -> list[Delta]:
        assert self.stream
        return await self.stream.read()

    async def aclose(self) -> None:
        self.closed_at = time.time_ns()
        if self.stream:
            await self.stream.aclose()

    def end(self) -> None:
        generation = self.generation
        attributes = _usage("gen_ai", generation.usage) | {
            "gen_ai.usage.output_tokens": generation.tokens,
            "gen_ai.response.finish_reasons": generation.finish and [generation.finish],
        }
        if cause := generation.action.cause:
            attributes |= {
                "toolcall_proxy.intervention.cause": cause,
                "toolcall_proxy.intervention.outcome": "helped" if generation.helped else "failed",
                "toolcall_proxy.intervention.tokens": generation.tokens,
            }
        error = (generation.error.code or "_OTHER") if generation.error else None
        _end(self.span, attributes, error, self.closed_at)


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER is {name!r}; use otlp, console or none")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if not (package := _PROTOCOLS.get((protocol or "http/protobuf").strip().lower())):
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use http/protobuf or grpc")
    exporter: SpanExporter = import_module(
        f"opentelemetry.exporter.otlp.proto.{package}.trace_exporter"
    ).OTLPSpanExporter()
    return exporter


def _usage(namespace: str, usage: Usage | None) -> dict[str, Any]:
    if not usage:
        return {}
    return {
        f"{namespace}.usage.input_tokens": usage.prompt,
        f"{namespace}.usage.cache_read.input_tokens": usage.cached,
        f"{namespace}.usage.output_tokens": usage.completion,
    }


def _end(span: Span, attributes: Mapping[str, Any], error: str | None, at: int | None = None) -> None:
    """End a span. Only an error's code is recorded, since its message may quote the prompt."""
    span.set_attributes({name: value for name, value in attributes.items() if value not in (None, "")})
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(at)
