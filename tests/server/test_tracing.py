"""The trace context on its way to the engine, and spans as an OTLP receiver on loopback gets them."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.backend import FakeBackend, Script
from tests.support.proxy import TOOLS, call, serving

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CONTEXT = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "shop=a1"}
PRIVATE = [{"role": "user", "content": "Private"}]


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, context=None):
        self.batches += request.resource_spans
        return otlp.ExportTraceServiceResponse()

    @property
    def spans(self):
        spans = (span for batch in self.batches for scope in batch.scope_spans for span in scope.spans)
        return sorted(spans, key=lambda span: span.start_time_unix_nano)


@contextmanager
def over_http(receiver):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            receiver.Export(
                otlp.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_port
        server.shutdown()


@contextmanager
def over_grpc(receiver):
    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port
    server.stop(None).wait()


@pytest.fixture
def receiver(request, monkeypatch):
    """A receiver that the proxy exports to. It has all the spans once the proxy has stopped."""
    receiver, protocol = Receiver(), getattr(request, "param", "")
    with (over_grpc if protocol == "grpc" else over_http)(receiver) as port:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield receiver


def attributes(holder):
    def plain(value):
        kind = value.WhichOneof("value")
        return [*map(plain, value.array_value.values)] if kind == "array_value" else getattr(value, kind)

    return {pair.key: plain(pair.value) for pair in holder.attributes}


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (CONTEXT, CONTEXT),
        (CONTEXT | {"tracestate": "shop=é".encode()}, {"traceparent": CONTEXT["traceparent"]}),
        (CONTEXT | {"traceparent": "garbled"}, {}),
    ],
)
def test_a_well_formed_trace_context_reaches_the_engine(backend, given, sent):
    with serving(backend, pass_routes=["all"]) as proxy:
        proxy.http.headers.update(given)
        proxy.choice()
        passed = backend.requests[0] | {"prompt": "Hello"}
        assert proxy.http.post("/v1/completions", json=passed).status_code == 200
    assert [{name: headers[name] for name in CONTEXT if name in headers} for headers in backend.headers] == [sent, sent]


@pytest.mark.parametrize("receiver", ["", "grpc"], indirect=True)
def test_each_generation_is_a_child_span_that_agrees_with_the_intervention_record(backend, receiver):
    text = call("Private city")
    backend.scripts = [Script([text[:20]], finish=None), Script([text[20:30], text[30:]])]
    with serving(backend) as proxy:
        proxy.http.headers.update(CONTEXT)
        answer = proxy.post(messages=PRIVATE, tools=TOOLS, temperature=0.5).json()
    request, first, second = receiver.spans
    assert {span.trace_id.hex() for span in receiver.spans} == {TRACE}
    assert request.parent_span_id.hex() == PARENT
    assert first.parent_span_id == second.parent_span_id == request.span_id
    assert first.end_time_unix_nano <= second.start_time_unix_nano < second.end_time_unix_nano
    assert [(headers["traceparent"], headers["tracestate"]) for headers in backend.headers] == [
        (f"00-{TRACE}-{span.span_id.hex()}-01", "shop=a1") for span in (first, second)
    ]
    assert (request.name, first.name) == ("POST /v1/chat/completions", "text_completion fake")
    assert (
        attributes(request).items()
        >= {
            "gen_ai.response.id": answer["id"],
            "toolcall_proxy.usage.output_tokens": answer["usage"]["completion_tokens"],
            "http.response.status_code": 200,
        }.items()
    )
    counts = [attributes(span).get("gen_ai.usage.output_tokens", 0) for span in receiver.spans]
    assert sum(counts) == answer["usage"]["completion_tokens"]
    assert attributes(request)["gen_ai.response.finish_reasons"] == ["tool_calls"]
    assert (attributes(first)["error.type"], attributes(first)["gen_ai.request.temperature"]) == (
        "backend_stream_broken",
        0.5,
    )
    (intervention,) = answer["toolcall_proxy"]["interventions"]
    assert {name: attributes(second)[f"toolcall_proxy.intervention.{name}"] for name in intervention} == intervention
    assert attributes(receiver.batches[0].resource)["service.name"] == "toolcall-proxy"
    assert "Private" not in str(receiver.batches)


def test_spans_name_the_adapter_that_answered(receiver):
    with FakeBackend(adapters=["tuned"]) as backend, serving(backend) as proxy:
        proxy.choice(model="tuned")
    request, generation = receiver.spans
    assert attributes(request)["gen_ai.request.model"] == attributes(generation)["gen_ai.request.model"] == "tuned"
    assert generation.name == "text_completion tuned"


def test_failures_and_other_routes_have_spans_without_text(backend, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    backend.say("", status=500, error="Cannot read: Private")
    with serving(backend, pass_routes=["all"]) as proxy:
        assert proxy.post(messages=PRIVATE).status_code == 502
        proxy.http.get("/v1/responses/resp_1")
        proxy.http.post("/tokenize", json={"prompt": "Private"})
    requests = [span for span in receiver.spans if not span.parent_span_id]
    assert [(span.name, attributes(span).get("error.type")) for span in requests] == [
        ("POST /v1/chat/completions", "backend_error"),
        ("GET /v1/responses/{id}", None),
        ("POST /tokenize", None),
    ]
    assert attributes(receiver.batches[0].resource)["service.name"] == "mine"
    assert "Private" not in str(receiver.batches)


@pytest.mark.parametrize(
    ("name", "value"),
    [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")],
)
def test_tracing_that_is_off_or_wrongly_set_leaves_the_proxy_serving(
    backend, receiver, monkeypatch, caplog, name, value
):
    monkeypatch.setenv(name, value)
    with serving(backend) as proxy:
        proxy.choice()
    assert not receiver.batches
    assert ("no spans are exported" in caplog.text) == (value == "http/json")


def test_the_sdk_is_not_imported_if_no_variable_is_set():
    code = "import sys, toolcall_proxy.server.run, toolcall_proxy.server.service as s; sys.exit(s._tracer_from_environment() or 'opentelemetry.sdk' in sys.modules)"
    assert (
        subprocess.run(
            [sys.executable, "-c", code], env={"PYTHONPATH": os.pathsep.join(sys.path)}, check=False
        ).returncode
        == 0
    )
