"""The Prometheus metrics of a server, and the ASGI middleware that exposes them."""

from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, make_asgi_app
from starlette.types import ASGIApp, Receive, Scope, Send

from s2fast.run import Run

Outcome = Literal["completed", "invalid", "canceled", "failed"]
METRICS_PATH = "/metrics"
SECONDS_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500)  # from an image to a long video


class ServerMetrics:
    """It has its own registry, so that a process can run several servers."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = self._create_counter("requests", "Generation requests, by outcome.", "outcome")
        for outcome in get_args(Outcome):  # `rate` misses the first increment of a series that did not exist
            self._requests.labels(outcome)
        self._queue_seconds = self._create_histogram("queue_seconds", "Time from a request to its start.")
        self._call_seconds = self._create_histogram("call_seconds", "Time of a completed pipeline call.")
        self._steps = self._create_counter("steps", "Denoising steps.")
        self._forecast_steps = self._create_counter("forecast_steps", "Steps that were forecast.")
        self._blocks = self._create_counter("block_evaluations", "Transformer blocks that ran.")
        self._cfg_blocks = self._create_counter("cfg_block_evaluations", "Blocks that stock CFG would have run.")
        self._captures = self._create_counter("graph_captures", "CUDA graphs that requests captured.")
        description = "The most GPU memory that tensors have taken, on the device of the last request."
        self._peak_memory = Gauge("peak_memory_bytes", description, namespace="s2fast", registry=self.registry)

    def count_request(self, outcome: Outcome) -> None:
        self._requests.labels(outcome).inc()

    def record_queue_time(self, seconds: float) -> None:
        self._queue_seconds.observe(max(seconds, 0))

    def record_run(self, run: Run, is_complete: bool) -> None:
        if is_complete:
            self._call_seconds.observe(run.seconds)
        self._steps.inc(len(run.masks))
        self._forecast_steps.inc(len(run.forecast_steps))
        self._blocks.inc(run.block_evaluations)
        self._cfg_blocks.inc(run.cfg_block_evaluations)
        self._captures.inc(run.captures)
        self._peak_memory.set(run.peak_memory_bytes or 0)

    def _create_counter(self, name: str, description: str, *label_names: str) -> Counter:
        return Counter(name, description, label_names, namespace="s2fast", registry=self.registry)

    def _create_histogram(self, name: str, description: str) -> Histogram:
        return Histogram(name, description, namespace="s2fast", registry=self.registry, buckets=SECONDS_BUCKETS)


class MetricsMiddleware:
    """Answers `METRICS_PATH` before the application does, so that a scrape does not reset its idle timer."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app, self._metrics_app = app, make_asgi_app(metrics.registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_scrape = scope["type"] == "http" and scope["path"] in (METRICS_PATH, scope["root_path"] + METRICS_PATH)
        await (self._metrics_app if is_scrape else self._app)(scope, receive, send)
