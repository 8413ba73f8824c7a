"""Counts and times, for Prometheus."""

from collections.abc import Sequence, Sized
from functools import partial

from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from qcandle.server.monitoring import Record
from qcandle.server.served import ServedModel

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, models: Sequence[ServedModel], inside: Sized) -> None:
        self._registry = CollectorRegistry()
        counter = partial(Counter, namespace="qcandle", registry=self._registry, labelnames=["model"])
        gauge = partial(Gauge, namespace="qcandle", registry=self._registry)
        histogram = partial(Histogram, namespace="qcandle", registry=self._registry, buckets=_SECONDS)

        self._requests = counter("requests", "Requests that have ended.", labelnames=["route", "status"])
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts, and of texts to embed or rerank.")
        self._cached_tokens = counter("cached_tokens", "Tokens of prompts that were not read again.")
        self._generated_tokens = counter("generated_tokens", "Tokens of answers.")
        self._prompt_seconds = counter("prompt_seconds", "Time that answers spent reading their prompts.")
        self._generation_seconds = counter("generation_seconds", "Time from answers' first tokens to their last.")
        self._request_seconds = histogram("request_seconds", "From a request to its response's end.", ["route"])
        self._first_token_seconds = histogram("first_token_seconds", "From a request to its first token.", ["model"])

        gauge("requests_in_progress", "Requests that are running or waiting.").set_function(inside.__len__)
        running = gauge("jobs_running", "Answers and other work that have a place.", ["model"])
        waiting = gauge("jobs_waiting", "Answers and other work that wait for a place.", ["model"])
        for served in models:
            running.labels(served.name).set_function(served.engine.running.__len__)
            waiting.labels(served.name).set_function(served.engine.waiting.__len__)
            for tokens in (self._prompt_tokens, self._cached_tokens, self._generated_tokens):
                tokens.labels(served.name)  # so that it is seen at 0

    def observe(self, record: Record) -> None:
        route = getattr(record.scope.get("route"), "path", "other")  # never the client's path: labels are kept for ever
        self._requests.labels(route, record.status).inc()
        self._request_seconds.labels(route).observe(record.seconds)
        if record.visit is None:
            return
        name = record.visit.served.name
        usage = record.visit.usage()
        self._prompt_tokens.labels(name).inc(usage.prompt)
        self._cached_tokens.labels(name).inc(usage.cached)
        self._generated_tokens.labels(name).inc(usage.generated)
        timings = [job.timing for job in record.visit.answering if job.timing.first_token_at]
        self._prompt_seconds.labels(name).inc(sum(timing.prompt_seconds for timing in timings))
        self._generation_seconds.labels(name).inc(sum(timing.generation_seconds for timing in timings))
        if timings:
            self._first_token_seconds.labels(name).observe(timings[0].first_token_at - record.began_at)

    async def report(self) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")
