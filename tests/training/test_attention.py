"""The `cpu` device's attention for training, against the plain loops of the `numba` device."""

from types import SimpleNamespace

import numpy as np
import pytest

from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import new_rows
from qcandle.backends.cpu.training.attention import Attending, attend, attend_back
from qcandle.backends.numba import attention as oracle
from qcandle.graph.operations import Heads, Sharpening

LENGTHS = [1, 83, 16, 2, 17, 150, 5]  # within a tile, across tiles and across blocks


class Case:
    """Random inputs, and one plan for both passes."""

    def __init__(self, heads, tokens, *, threads=2, window=None, chunked=False, cap=None, sinks=False, spread=1.0):
        rng = np.random.default_rng(0)
        self.heads = heads
        self.weights = {"sinks": np.float32(rng.normal(1, 2, heads.query))} if sinks else {}
        self.settings = SimpleNamespace(
            heads=heads,
            scale=spread * heads.size**-0.5,
            window=window,
            chunked=chunked,
            cap=cap,
            sharpening=Sharpening(0.2, 10),
            sinks="sinks" if sinks else None,
        )
        self.widths = {
            "queries": heads.query * heads.size,
            "keys": heads.key_value * heads.size,
            "values": heads.key_value * heads.value_size,
            "g": heads.query * heads.value_size,
        }
        self.rows = {name: new_rows(tokens, width) for name, width in self.widths.items()}
        for name, width in self.widths.items():
            self.rows[name][:, :width] = rng.standard_normal((tokens, width))
        self.inputs = Attending(
            self.rows["queries"],
            self.rows["keys"],
            self.rows["values"],
            np.zeros(tokens, np.int64),
            np.zeros(tokens, np.int64),
            np.zeros(tokens, np.float32),
            self.weights.get("sinks"),
        )
        self.gradient_widths = [self.widths["queries"], self.widths["keys"], self.widths["values"], heads.query]
        self.out = new_rows(tokens, self.widths["g"] + heads.query)
        self.every = new_rows(tokens, sum(self.gradient_widths))
        self.plan = Plan(threads)
        attend(self.plan, self.settings, self.inputs, self.out)
        attend_back(self.plan, self.settings, self.inputs, self.out, self.rows["g"], self.every)

    def run(self, lengths):
        """The result, and the gradients for the queries, keys, values and sinks."""
        for text in _texts(lengths):
            self.inputs.firsts[text] = text.start
            self.inputs.ends[text] = text.stop
            self.inputs.scales[text] = self._sight(text)[0]
        self.out[:] = np.nan  # buffers are reused, so they may hold anything
        self.every[:] = np.nan
        self.plan.run()
        *gradients, padding = np.split(self.every.copy(), np.cumsum(self.gradient_widths), axis=1)
        assert not padding.any()
        assert not self.out[:, self.widths["g"] + self.heads.query :].any()
        return [self.out[:, : self.widths["g"]].copy(), *gradients]

    def expected(self, lengths):
        by_text = []
        for text in _texts(lengths):
            q, k = (self._in_heads(name, text, self.heads.size) for name in ("queries", "keys"))
            v, g = (self._in_heads(name, text, self.heads.value_size) for name in ("values", "g"))
            sight = self._sight(text)
            parts = [oracle.attend(q, k, v, *sight), *oracle.attend_back(q, k, v, *sight, g)]
            by_text.append([part.reshape(len(q), -1) for part in parts])
        return [np.vstack(parts) for parts in zip(*by_text, strict=True)]

    def _in_heads(self, name, text, size):
        return oracle.in_heads(self.rows[name][text, : self.widths[name]].astype(np.float64), size)

    def _sight(self, text):
        weights = {name: weight.astype(np.float64) for name, weight in self.weights.items()}
        return oracle.sight_of(self.settings, np.arange(text.stop - text.start), weights)


def _texts(lengths):
    return [slice(end - length, end) for length, end in zip(lengths, np.cumsum(lengths), strict=True)]


def _check(case, lengths=LENGTHS, tolerance=1e-5):
    for found, expected in zip(case.run(lengths), case.expected(lengths), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    "heads",
    [
        Heads(1, 1, 1),
        Heads(6, 2, 7),
        Heads(3, 3, 22, key_only=9),
        Heads(9, 3, 64),
        Heads(2, 1, 80),
        Heads(2, 2, 128),
        pytest.param(Heads(2, 1, 256), marks=pytest.mark.slow),
        pytest.param(Heads(3, 1, 576, key_only=64), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_heads_of_any_shape(heads):
    _check(Case(heads, sum(LENGTHS)))


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("window", [2, 7, 16, 70, 2**40])
def test_windows(window, chunked):
    _check(Case(Heads(4, 2, 12), sum(LENGTHS), window=window, chunked=chunked))


@pytest.mark.parametrize("window", [None, 20])
def test_caps_and_sinks(each_target, window):
    _check(Case(Heads(6, 2, 22, key_only=3), sum(LENGTHS), window=window, cap=2.5, sinks=True))


def test_scores_beyond_the_range_of_exp():
    _check(Case(Heads(4, 2, 12), sum(LENGTHS), spread=60.0), tolerance=2e-4)


def test_a_plan_is_replayed_for_other_texts():
    case = Case(Heads(4, 2, 12), sum(LENGTHS))
    for lengths in (LENGTHS, [sum(LENGTHS)], LENGTHS[::-1]):
        _check(case, lengths)


def test_a_single_token():
    case = Case(Heads(4, 2, 12), 1, cap=2.5, sinks=True)
    _check(case, [1])


def test_the_same_bits_at_any_thread_count():
    results = [np.hstack(Case(Heads(6, 2, 7), sum(LENGTHS), threads=threads).run(LENGTHS)) for threads in (1, 2, 5)]
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


def test_neighbours_change_no_bit():
    case = Case(Heads(4, 2, 12), 200)
    before = np.hstack(case.run([21, 150, 29]))
    for rows in case.rows.values():
        rows[:21] = np.nan
        rows[171:] = np.nan
    after = np.hstack(case.run([3, 18, 150, 20, 9]))
    assert before[21:171].tobytes() == after[21:171].tobytes()


def test_rows_after_the_last_gradient_get_exact_zeros():
    """Anything tiny there would shrink to slow subnormals in the layers below."""
    case = Case(Heads(4, 2, 12), 40)
    case.rows["g"][21:] = 0
    _, *gradients = case.run([40])
    assert not np.hstack(gradients)[21:].any()


def test_sharp_attention_leaves_no_subnormal():
    case = Case(Heads(4, 2, 12), 150, spread=60.0)
    case.rows["g"][:-1] = 0
    case.rows["g"] *= 1e-20
    sizes = np.abs(np.hstack(case.run([150])))
    assert sizes[sizes > 0].min() >= np.finfo(np.float32).smallest_normal
