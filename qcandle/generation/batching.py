"""Continuous batching: requests join and leave between steps, and share each reading of the weights."""

from collections.abc import Iterable, Iterator
from itertools import islice
from numbers import Integral

from qcandle.errors import InputError, QcandleError
from qcandle.generation.request import Request
from qcandle.runtime.context import CHUNK, step

PARALLEL = 8  # requests at once, unless the caller says otherwise
_CHUNK_BESIDE_ANSWERS = 128  # prompt tokens in a step that answers are waiting for


def advance(requests: list[Request]) -> list[str | QcandleError]:
    """One step for requests that have begun and not finished: for each, its new text, or why it cannot go on."""
    budget = CHUNK if all(request.unread for request in requests) else _CHUNK_BESIDE_ANSWERS
    feeds = {}
    for request in requests:
        if budget or not request.unread:
            feeds[request] = request.next_feed(budget, may_guess=len(requests) == 1)
            budget -= len(feeds[request].ids) if request.unread else 0
    ordered = sorted(feeds.items(), key=lambda item: len(item[1].ids))  # fewer shapes of step to record
    logits = step([feed for _, feed in ordered])
    outcomes = dict[Request, str | QcandleError]()
    for request, feed in ordered:
        try:
            outcomes[request] = request.take(feed, logits[: feed.outputs])
        except QcandleError as error:
            outcomes[request] = error
        logits = logits[feed.outputs :]
    return [outcomes.get(request, "") for request in requests]


def run_all(requests: Iterable[Request], parallel: int) -> Iterator[tuple[Request, QcandleError | None]]:
    """Each request as it ends. They are taken from `requests` only as there is room."""
    if not isinstance(parallel, Integral) or parallel < 1:
        raise InputError(f"parallel must be a positive whole number, not {parallel!r}")
    waiting = iter(requests)
    running = list[Request]()
    while True:
        while len(running) < parallel and (joining := list(islice(waiting, 1))):
            if joining[0].answer.finish_reason:
                yield joining[0], None
            else:
                joining[0].begin(has_sequel=False)
                running += joining
        if not running:
            return
        for request, outcome in zip(running[:], advance(running), strict=True):
            if not isinstance(outcome, str) or request.answer.finish_reason:
                running.remove(request)
                yield request, None if isinstance(outcome, str) else outcome
