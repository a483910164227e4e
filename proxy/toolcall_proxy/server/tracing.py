"""Distributed tracing. A client's trace always goes on to the engine; spans of our own are optional."""

import logging
import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

from starlette.datastructures import Headers

if TYPE_CHECKING:
    from toolcall_proxy.server.spans import Tracer

log = logging.getLogger(__name__)

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[ -~]{0,200})?")
_TRACESTATE = re.compile(r"[\t -~]+")
_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")


def trace_headers(headers: Headers) -> Mapping[str, str]:
    """The client's W3C trace context, if it is well formed."""
    if not _TRACEPARENT.fullmatch(parent := headers.get("traceparent", "")):
        return {}
    state = ",".join(headers.getlist("tracestate"))
    return {"traceparent": parent} | ({"tracestate": state} if _TRACESTATE.fullmatch(state) else {})


def tracer_from_environment() -> "Tracer | None":
    """None, with the SDK not even imported, unless the OTEL_* variables ask for traces.

    Clusters set those variables for every pod, so one that cannot be obeyed gets only a warning.
    """
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or "otlp"
    disabled = exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or not any(map(os.environ.get, _SWITCHES)):
        return None
    if not (find_spec("opentelemetry.sdk") and find_spec("opentelemetry.exporter")):
        log.warning("no spans are exported: the OTEL_* variables need the extra toolcall-proxy[otel]")
        return None
    from toolcall_proxy.server.spans import Tracer

    try:
        return Tracer(exporter)
    except (ValueError, OSError, ImportError) as error:
        log.warning("no spans are exported: %s", error)
        return None
