"""Prometheus metrics. They are updated once per request, never per token, and no label holds a client's text."""

import os
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import InfoMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

from toolcall_proxy import __version__
from toolcall_proxy.core.events import Usage
from toolcall_proxy.generation.actions import RequestStats

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # This environment variable is set if there are several workers.
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_SHARES = (0, 0.25, 0.5, 0.75, 0.9, 0.99, 1)
_CALL_OUTCOMES = {"cut_call": "cut", "malformed_call": "malformed"}


class Metrics:
    """One worker's metrics. With several workers, `exposition` adds up the values of them all."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"toolcall_proxy_{name}", help, ["model", *labels], registry=registry)

        def histogram(name: str, help: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"toolcall_proxy_{name}", help, ["model"], registry=registry, buckets=buckets)

        self.open_streams = Gauge(
            "toolcall_proxy_open_streams",
            "Backend streams that are open",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._requests = counter("requests_total", "Requests, by finish reason or error code", "api", "outcome")
        self._first_token = histogram("time_to_first_token_seconds", "From the request to the backend's first event")
        self._duration = histogram("request_duration_seconds", "From the request to the end of its answer")
        self._cached = histogram("prompt_cached_share", "How much of a prompt the engine had cached", _SHARES)
        self.store_failures = Counter(
            "toolcall_proxy_store_failures_total", "Failed uses of the store", registry=registry
        )
        self.store_evictions = Counter(
            "toolcall_proxy_store_evictions_total", "Turns and responses evicted from a full store", registry=registry
        )
        self._tokens = counter("tokens_total", "Tokens, as the backend counts them", "kind")
        self._calls = counter("tool_calls_total", "Calls that the model began", "outcome")
        self._repairs = counter(
            "repairs_total", "Malformed model output that was repaired, dropped or let through", "kind"
        )
        self._extra_generations = counter("extra_generations_total", "Generations beyond an answer's first", "cause")
        self._interventions = counter("interventions_total", "Faults that the proxy acted on", "cause", "outcome")
        self._intervention_tokens = counter(
            "intervention_tokens_total", "Tokens that interventions cost", "cause", "outcome"
        )
        self._backend_errors = counter("backend_errors_total", "Requests that the backend failed", "kind")
        self._prefix_breaks = counter("prefix_breaks_total", "Prompts that did not extend the previous one", "cause")
        self._warmings = counter("warming_requests_total", "Requests that had the engine read ahead", "outcome")
        self._warming_tokens = counter("warming_tokens_total", "Prompt tokens of completed warming requests", "kind")

    def record(self, api: str, model: str, outcome: str, stats: RequestStats, started: float, ended: float) -> None:
        """Count a request that has ended. The times are from `time.monotonic`."""
        self._requests.labels(model, api, outcome).inc()
        if outcome.startswith("backend_"):
            self._backend_errors.labels(model, outcome.removeprefix("backend_")).inc()
        for cause in stats.causes:
            self._extra_generations.labels(model, cause).inc()
        for intervention in stats.intervention_records:
            self._interventions.labels(model, intervention.cause, intervention.outcome).inc()
            self._intervention_tokens.labels(model, intervention.cause, intervention.outcome).inc(intervention.tokens)
        if stats.prefix_break:
            self._prefix_breaks.labels(model, stats.prefix_break.cause).inc()
        if stats.first_token_at is None:
            return
        self._first_token.labels(model).observe(stats.first_token_at - started)
        self._duration.labels(model).observe(ended - started)
        usage = stats.usage
        if stats.cached_share is not None:
            self._cached.labels(model).observe(stats.cached_share)
        for kind, count in (("prompt", usage.prompt), ("completion", usage.completion), ("cached", usage.cached or 0)):
            if count > 0:
                self._tokens.labels(model, kind).inc(count)
        if stats.calls:
            self._calls.labels(model, "complete").inc(stats.calls)
        for kind, count in stats.repairs.items():
            family = self._calls if kind in _CALL_OUTCOMES else self._repairs
            family.labels(model, _CALL_OUTCOMES.get(kind, kind)).inc(count)

    def record_warming(self, model: str, outcome: str, usage: Usage) -> None:
        self._warmings.labels(model, outcome).inc()
        self._warming_tokens.labels(model, "prompt").inc(max(0, usage.prompt))
        self._warming_tokens.labels(model, "cached").inc(max(0, usage.cached or 0))

    def exposition(self) -> bytes:
        if SHARED_FOLDER not in os.environ:
            return generate_latest(_OwnSeries(self._registry))
        _forget_dead_workers(Path(os.environ[SHARED_FOLDER]))
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(_OwnSeries(registry))


class _OwnSeries:
    """Leaves out the `_created` series, and the metrics of a host application that shares the workers' folder.

    prometheus_client has a switch for the former, but it would change a host's own metrics too.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        # This is not in the registry, since an Info metric does not work with several workers.
        yield InfoMetricFamily("toolcall_proxy_build", "The running release", {"version": __version__})
        for metric in self._registry.collect():
            if metric.name.startswith("toolcall_proxy_"):
                metric.samples = [sample for sample in metric.samples if sample.name != f"{metric.name}_created"]
                yield metric


def _forget_dead_workers(folder: Path) -> None:
    """Drop the gauge files of workers that were killed. Their streams would otherwise still count as open."""
    for file in folder.glob("gauge_livesum_*.db"):
        pid = int(file.stem.rpartition("_")[2])
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            mark_process_dead(pid)  # type: ignore[no-untyped-call]
