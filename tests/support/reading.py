"""Watching what a model reads, and what its contexts hold."""

from contextlib import contextmanager
from unittest import mock

from qcandle.runtime.runner import Runner


@contextmanager
def counting_tokens():
    """A list that gets the number of tokens in each step of any model."""
    counts, step = [], Runner.step

    def counted(runner, readings, result):
        counts.append(sum(len(reading.ids) for reading in readings))
        return step(runner, readings, result)

    with mock.patch.object(Runner, "step", counted):
        yield counts


def cache_bytes(context):
    return sum(segment.nbytes for shelf in context._sequence.cache._segments for segment in shelf.values())
