"""What a user can do with a model, done on the cuda device and held against the cpu device."""

import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import numpy as np
import pytest
from support import references, talker, tiny
from support.adapters import write_adapter
from support.devices import gpu_devices
from support.reading import counting_tokens
from support.serving import serving

import qcandle
from qcandle.backends.cuda import program
from qcandle.backends.cuda.emulated import EmulatedGpu
from qcandle.backends.cuda.gpu import Copy
from qcandle.backends.cuda.placement import WORKING_BYTES
from qcandle.backends.cuda.tuning import Tuning
from qcandle.errors import DeviceError, InputError
from qcandle.kernels.gpu.arrays import GpuArray
from qcandle.kernels.gpu.kernel import Launch

IDS = np.random.default_rng(0).integers(3, 256, 400).tolist()
GREEDY = {"temperature": 0, "logprobs": 0, "logit_bias": {talker.END: -np.inf}}
TOLERANCE = 5e-3  # of the largest number. Keys, values and a prompt's products are float16.
OUT_OF_MEMORY = r"\Athe GPU is out of memory: [\d,]+ bytes are needed, and [\d,]+ of [\d,]+ are free\Z"

each_device = pytest.mark.parametrize("device", gpu_devices(kinds=["cuda"]))
each_device_slowly = pytest.mark.parametrize("device", gpu_devices(kinds=["cuda"], slow=True))


def llama_and_slowly(*families):
    cases = [("llama", False), *((family, True) for family in families)]
    return pytest.mark.parametrize(
        ("family", "device"),
        [
            pytest.param(family, *device.values, marks=device.marks)
            for family, slow in cases
            for device in gpu_devices(kinds=["cuda"], slow=slow)
        ],
    )


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    """In float32, so that the cpu device rounds no activation."""
    folder = tmp_path_factory.mktemp("cuda")
    return cache(lambda family: tiny.write(folder / f"{family}.gguf", *talker.contents(family)))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())


def assert_follows_the_cpu(path, prompt, tokens, logprobs):
    """Whatever the tokens are, since a near tie may fall either way."""
    logits = qcandle.load(path).context().feed(prompt + tokens[:-1], all_logits=True)[len(prompt) - 1 :]
    expected = references.log_softmax(logits)[range(len(tokens)), tokens]
    np.testing.assert_allclose(logprobs, expected, rtol=0, atol=TOLERANCE * np.abs(logits).max())


def assert_is_the_cpus(path, done):
    assert_follows_the_cpu(path, done.prompt_tokens, done.tokens, [entry.logprob for entry in done.logprobs])


@llama_and_slowly("qwen35")
def test_texts_that_join_and_leave_a_batch(family, device, path_of):
    model = qcandle.load(path_of(family), device=device)
    prompts = [IDS[:126], IDS[1:2], IDS[2:11], IDS[3:6]]  # the first grows into a second segment
    with counting_tokens() as counts:
        together = model.generate_many(prompts, parallel=3, max_tokens=5, **GREEDY)
    assert 3 in counts
    assert [(done.prompt_tokens, len(done.tokens)) for done in together] == [(prompt, 5) for prompt in prompts]
    for done in together:
        assert_is_the_cpus(path_of(family), done)


@each_device
def test_a_wrong_guess_leaves_no_trace(device, path_of):
    text = IDS[:12]
    answer = [*text[:7], *IDS[20:23], *text[2:]]  # it copies the prompt, strays, and copies again
    script = iter(answer)
    model = qcandle.load(path_of("llama"), device=device)
    context = model.context()
    with counting_tokens() as counts:
        done = model.generate(text * 2, context=context, sampler=lambda _: next(script, talker.END), logprobs=0)
    assert done.tokens == answer
    assert sum(counts) > len(context)  # some tokens were read, and taken back
    assert_is_the_cpus(path_of("llama"), done)


@llama_and_slowly("qwen35", "qwen3moe")
def test_the_same_calls_give_the_same_bits_alone_and_in_threads(family, device, path_of):
    def read(model, first):
        context = model.context()
        return [context.feed(IDS[first : first + 20]), *(context.feed([token]) for token in IDS[first : first + 3])]

    with ThreadPoolExecutor(1) as loader:
        shared = loader.submit(qcandle.load, path_of(family), device=device).result()
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(read, [shared] * 8, range(8)))
    np.testing.assert_array_equal(found, [read(qcandle.load(path_of(family), device=device), n) for n in range(8)])
    assert_close(found[0], read(qcandle.load(path_of(family)), 0))


@llama_and_slowly("qwen35")
def test_a_saved_context_goes_on_with_the_same_bits(family, device, path_of, tmp_path):
    context = qcandle.load(path_of(family), device=device).context()
    context.feed(IDS[:140])
    context.save(tmp_path / "saved")
    restored = qcandle.load(path_of(family), device=device).context(path=tmp_path / "saved")
    with counting_tokens() as counts:
        found = restored.feed([7])
    assert counts == [1]
    np.testing.assert_array_equal(found, context.feed([7]))
    on_the_cpu = qcandle.load(path_of(family)).context(path=tmp_path / "saved")
    assert_close(found, on_the_cpu.feed([7]))
    restored.rewind(20)
    assert_close(restored.feed([7]), qcandle.load(path_of(family)).context().feed([*IDS[:20], 7]))


@llama_and_slowly("qwen35", "qwen3moe")
def test_a_token_is_one_graph_with_one_copy_each_way_and_allocates_nothing(family, device, path_of, monkeypatch):
    (gpu,) = program.gpus_named(device.partition(":")[2])
    facts = {name: getattr(gpu, name) for name in ("capability", "processors", "shared_limit")}
    spy = mock.Mock(wraps=gpu, **facts)
    replayed = []

    def record(work):
        replay = gpu.record(work)
        return lambda: (replayed.append(work), replay())

    spy.record.side_effect = record
    monkeypatch.setattr(program, "gpus_named", lambda _: [spy])
    context = qcandle.load(path_of(family), device=device).context()
    context.feed(IDS[:20])
    context.feed([1])
    spy.reset_mock()
    replayed.clear()
    for token in IDS[:3]:
        context.feed([token])

    assert {call[0] for call in spy.method_calls} == {"check_process"}
    assert [work is replayed[0] for work in replayed] == [True] * 3
    up, *kernels, down = replayed[0]
    assert {type(item) for item in kernels} == {Launch}
    assert (type(up), type(up.target), up.source.nbytes < 100) == (Copy, GpuArray, True)
    assert (type(down), type(down.target), down.source.nbytes) == (Copy, np.ndarray, 4 * len(context.feed([1])))


@each_device_slowly
def test_two_adapters_are_as_if_merged(device, tmp_path):
    metadata, tensors = talker.contents()
    merged = dict(tensors)
    adapters = {}
    for rank, scale in ((4, 1.0), (3, -0.5)):
        path, updates = write_adapter(tmp_path / f"{rank}.gguf", tensors, rank, "llama")
        adapters[path] = scale
        merged |= {name: merged[name] + scale * update for name, update in updates.items()}
    context = qcandle.load(tiny.write(tmp_path / "m", metadata, tensors), device=device, adapters=adapters).context()
    found = [context.feed(IDS[:20]), context.feed([IDS[20]])]
    assert_close(found, references.llama_states(metadata, merged, IDS[:21])[1][-2:])


@each_device
def test_a_decoder_embeds_scores_and_shows_its_states(device, path_of):
    def uses(model):
        scores = model.score(IDS[:20], [IDS[20:23], IDS[30:31]])
        yield [logprob for score in scores for logprob in score.token_logprobs]
        yield model.embed([IDS[:20], IDS[5:8]], pooling="mean")
        yield model.context().hidden_states(IDS[:20])

    for found, expected in zip(*(uses(qcandle.load(path_of("llama"), device=d)) for d in (device, "cpu")), strict=True):
        assert_close(found, expected)


@each_device_slowly
def test_the_server_answers_several_at_once(device, path_of):
    prompts = [IDS[:20], IDS[:23], IDS[4:6]]
    letters = {str(token): 100 for token in range(97, 123)}  # whose texts name them
    options = {"max_tokens": 5, "temperature": 0, "logprobs": 0, "logit_bias": letters}
    with serving(path_of("llama"), "--device", device) as server, ThreadPoolExecutor(3) as clients:
        answers = list(clients.map(lambda ids: server.ask("/v1/completions", {"prompt": ids, **options}), prompts))
    for prompt, (status, body) in zip(prompts, answers, strict=True):
        assert status == 200, body
        (choice,) = body["choices"]
        assert len(choice["text"]) == 5
        tokens = list(choice["text"].encode())
        assert_follows_the_cpu(path_of("llama"), prompt, tokens, choice["logprobs"]["token_logprobs"])


@each_device_slowly
def test_the_readmes_model_knows_paris(device, smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in qcandle.load(smol, device=device).generate(question, temperature=0, max_tokens=7).text


@pytest.mark.parametrize("detail", ["x", "-1", "0,", "0,emulated", "0 "])
def test_a_gpu_is_named_by_its_number(detail):
    with pytest.raises(InputError, match=re.escape(f"no device 'cuda:{detail}'; GPUs are named by number")):
        qcandle.load("missing.gguf", device=f"cuda:{detail}")


@each_device
def test_what_it_cannot_do_is_refused_before_the_model_is_looked_for(device):
    with pytest.raises(InputError, match=r"the cuda device has no cache type 'Q8_0'; it has F16$"):
        qcandle.load("missing.gguf", device=device, cache_type="Q8_0")
    with pytest.raises(InputError, match=f"no device '{device}' that trains"):
        qcandle.Trainer("missing.gguf", device=device)


@each_device
def test_a_closed_model_leaves_nothing_allocated(device, path_of, monkeypatch):
    (gpu,) = program.gpus_named(device.partition(":")[2])
    owners = weakref.WeakSet()

    def allocate(size, allocate=gpu.allocate):
        array = allocate(size)
        owners.add(array.owner)
        return array

    monkeypatch.setattr(gpu, "allocate", allocate)
    monkeypatch.setattr(program, "gpus_named", lambda _: [gpu])
    with qcandle.load(path_of("llama"), device=device) as model:
        model.generate(IDS[:20], max_tokens=2, **GREEDY)
        assert owners
    assert not owners


# Filling a real GPU would harm its other users, so these are only emulated.


@pytest.fixture
def small_gpu(monkeypatch):
    gpu = EmulatedGpu(memory=WORKING_BYTES + 10**6)
    monkeypatch.setattr(program, "gpus_named", lambda _: [gpu])
    return gpu


def test_memory_that_another_takes_during_loading_is_an_error_that_leaves_nothing(small_gpu, path_of, monkeypatch):
    free = small_gpu.free_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(small_gpu, "free_bytes", lambda: free)
        patch.setattr(small_gpu._memory, "size", 300_000)
        with pytest.raises(DeviceError, match=OUT_OF_MEMORY) as _kept:  # as a prompt or a notebook keeps the last one
            qcandle.load(path_of("llama"), device="cuda")
    assert small_gpu.free_bytes() == free


@pytest.mark.parametrize(("count", "room"), [(1, 100), (200, 200_000)], ids=["for the cache", "for a step"])
def test_a_context_goes_on_after_memory_ran_out(count, room, small_gpu, path_of, monkeypatch):
    context = qcandle.load(path_of("llama"), device="cuda").context()
    context.feed(IDS[:127])
    context.feed([IDS[127]])
    context._runner.program.tune(Tuning())  # which drops the idle steps
    free = small_gpu.free_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(small_gpu._memory, "size", small_gpu._memory.size - free + room)
        with pytest.raises(DeviceError, match=OUT_OF_MEMORY) as _kept:
            context.feed(IDS[128 : 128 + count])
    assert (context.tokens, small_gpu.free_bytes()) == (IDS[:128], free)
    assert_close(context.feed([7]), qcandle.load(path_of("llama")).context().feed([*IDS[:128], 7]))


def test_idle_steps_give_their_memory_to_a_growing_cache(small_gpu, path_of, monkeypatch):
    context = qcandle.load(path_of("llama"), device="cuda").context()
    context.feed(IDS[:127])
    context.feed([IDS[127]])
    monkeypatch.setattr(small_gpu._memory, "size", small_gpu._memory.size - small_gpu.free_bytes())
    assert_close(context.feed([7]), qcandle.load(path_of("llama")).context().feed([*IDS[:128], 7]))


def test_idle_steps_give_their_memory_to_an_answer(small_gpu, path_of, monkeypatch):
    model = qcandle.load(path_of("llama"), device="cuda")
    context = model.context()
    context.feed(IDS[:40])
    monkeypatch.setattr(small_gpu._memory, "size", small_gpu._memory.size - small_gpu.free_bytes())
    assert len(model.generate(IDS[:41], context=context, max_tokens=2, **GREEDY).tokens) == 2
