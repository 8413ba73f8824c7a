"""What the passes make of each family: a fusion that stops matching changes no result, so it is pinned here."""

import pytest
from support import tiny, variants
from support.adapters import write_adapter
from support.graphs import Builder

import qcandle
from qcandle.backends.cpu import schedule
from qcandle.backends.cpu.plan import profiling
from qcandle.graph.buffers import in_stages, shared_buffers
from qcandle.graph.operations import Apply, Rotate
from qcandle.graph.values import ordered
from qcandle.graph.wanted import only_wanted_rows
from qcandle.models.families import FAMILIES

ATTEND = ["rope and cache", "attention", "merge attention", "attn_output"]
ATTENTION = ["norm", "attn_q, attn_k, attn_v", *ATTEND]
STACKED_ATTENTION = ["norm", "attn_qkv", *ATTEND]
DENSE = ["norm", "gate and up", "ffn_down"]
EXPERTS = ["norm", "ffn_gate_inp", "route", "route", "route", "gate and up", "ffn_down_exps", "add experts"]
DELTA = ["norm", "attn_qkv, ssm_beta, ssm_alpha, attn_gate", "convolution", "delta rule", "norm"]
CONVOLUTION = ["norm", "in_proj", "convolution", "round activations", "out_proj"]
LLAMA = [*ATTENTION, *DENSE]
SANDWICH = [*ATTENTION, "norm", *DENSE, "norm"]
PARALLEL = [*ATTENTION[:-1], "gate and up", "ffn_down", "attn_output"]
ROW_NORMS = ["attn_q, attn_k, attn_v", *["norm", "unpack activations"] * 2, *ATTEND]
SHARED = ["norm", "gate and up", *EXPERTS[1:], "ffn_down_shexp", "add"]
GATED_SHARED = [
    *("norm", "ffn_gate_inp, ffn_gate_inp_shexp", *EXPERTS[2:-1]),
    *("gate and up", "ffn_down_shexp", "sigmoid", "multiply", "add experts", "add"),
]
SCALED = ["multiply", "add"]
SCAN = ["norm", "ssm_in", "convolution", "scan", "norm"]
GROUPED_SCAN = [*SCAN, "round activations", "ssm_out"]
LATENT = [
    *("norm", "attn_q_a, attn_kv_a_mqa", "norm", "attn_q_b", "round activations", "attn_k_b", "join"),
    *("norm", "unpack activations", "join", *ATTEND[:-1], "attn_v_b", "round activations", "attn_output"),
]
ROTATED_FIRST = [*ATTENTION[:2], "rope", "rope", *ATTEND]
WEIGHTED_FIRST = [*SHARED[:6], "unpack activations", "route", "multiply", "round activations", *SHARED[6:]]
LAYER_GATE = [*ATTEND, "norm", *DENSE, "norm", "round activations", "inp_gate", "gelu"]
LAYER_TABLE = [
    "expand rows",
    "multiply",
    "round activations",
    "per_layer_model_proj",
    "multiply",
    "norm",
    "add",
    "multiply",
]
LAYER_EMBEDDING = ["columns", "multiply", "round activations", "proj", "norm", "multiply"]
STORING = [*ATTENTION[:2], "norm", "rope and cache", *LAYER_GATE]

JOBS = {  # all but the first look-up and the last two
    "llama": LLAMA * 2,
    "mistral3": LLAMA * 2,
    "smollm3": LLAMA * 5,
    "qwen2": LLAMA * 2,
    "qwen3": LLAMA * 2,
    "qwen3moe": [*ATTENTION, *EXPERTS] * 2,
    "qwen35": [*DELTA, "round activations", "ssm_out", *DENSE, *LLAMA] * 2,
    "gemma2": ["multiply", *SANDWICH * 2],
    "gemma3": ["multiply", *SANDWICH * 6],
    "phi2": PARALLEL * 2,
    "command-r": [*PARALLEL * 2, "norm"],
    "cohere2": [*PARALLEL * 4, "norm"],
    "seed_oss": LLAMA * 2,
    "starcoder2": LLAMA * 2,
    "qwen2vl": LLAMA * 2,
    "qwen3vl": LLAMA * 2,
    "gemma": ["multiply", *LLAMA * 2],
    "qwen3vlmoe": [*ATTENTION, *EXPERTS] * 2,
    "qwen2moe": [*ATTENTION, *GATED_SHARED] * 2,
    "qwen35moe": [*DELTA, "round activations", "ssm_out", *GATED_SHARED, *ATTENTION, *GATED_SHARED],
    "glm4moe": [*LLAMA, *[*ATTENTION, *SHARED] * 2],
    "lfm2moe": [*CONVOLUTION, *DENSE, *ATTENTION, *EXPERTS],
    "minimax-m2": ["norm", *ROW_NORMS, *EXPERTS] * 2,
    "olmoe": ["norm", *ROW_NORMS, *EXPERTS] * 2,
    "olmo2": ["round activations", *ROW_NORMS, "norm", "round activations", *DENSE[1:], "norm"] * 2,
    "granite": ["multiply", *[*ATTENTION, *SCALED, *DENSE, *SCALED] * 2, "norm"],
    "granitemoe": ["multiply", *[*ATTENTION, *SCALED, *SHARED[:-1], *SCALED] * 2, "norm"],
    "hunyuan-dense": [*ROTATED_FIRST, *DENSE] * 2,
    "llama4": [
        *ROTATED_FIRST,
        *DENSE,
        *ROTATED_FIRST,
        *WEIGHTED_FIRST,
        *ROTATED_FIRST,
        *DENSE,
        *ATTENTION,
        *WEIGHTED_FIRST,
    ],
    "qwen3next": [
        *("norm", "attn_qkv, ssm_ba, attn_gate", *DELTA[2:], "round activations", "ssm_out"),
        *(*GATED_SHARED, *ATTENTION, *GATED_SHARED),
    ],
    "gemma4": [
        *("multiply", *STORING, *LAYER_TABLE, *LAYER_EMBEDDING, *STORING, *LAYER_EMBEDDING),
        *["norm", "attn_q", *LAYER_GATE, *LAYER_EMBEDDING] * 2,
    ],
    "gpt-oss": [*ATTENTION, *EXPERTS] * 2,
    "deepseek2": [*LATENT, *DENSE, *LATENT, *SHARED],
    "granitehybrid": [
        *("multiply", *SCAN, "ssm_out", *SCALED, *SHARED[:-1], *SCALED),
        *(*ATTENTION, *SCALED, *SHARED[:-1], *SCALED, "norm"),
    ],
    "mamba2": GROUPED_SCAN * 2,
    "nemotron_h": [*GROUPED_SCAN, *DENSE, *LLAMA],
    "nemotron_h_moe": [*GROUPED_SCAN, *SHARED, *ATTENTION, *SHARED],
    "phi3": [*STACKED_ATTENTION, *DENSE] * 2,
    "glm4": SANDWICH * 2,
    "lfm2": [*CONVOLUTION, *DENSE, *LLAMA, *CONVOLUTION, *DENSE],
    "gpt2": ["expand rows", "add", *[*STACKED_ATTENTION, *DENSE] * 2],
    "ernie4_5-moe": [*LLAMA, *ATTENTION, *SHARED],
    "exaone4": ["round activations", *ATTENTION[1:], "norm", "round activations", *DENSE[1:], "norm"] * 2,
    "bailingmoe": [*ATTENTION, *SHARED] * 2,
    "bailingmoe2": [*STACKED_ATTENTION, *DENSE, *STACKED_ATTENTION, *SHARED],
    "hunyuan-moe": [*ROTATED_FIRST, *SHARED] * 2,
}
SAME_JOBS = {
    "llama": "ernie4_5 internlm2 xverse exaone pangu-embedded arcee nemotron jais2 orion",
    "phi3": "chatglm qwen codeshell",
    "ernie4_5-moe": "dots1 deepseek",
    "hunyuan-dense": "maincoder",
    "granite": "minicpm",
    "deepseek2": "mistral4",
    "gpt2": "starcoder",
}
JOBS |= {other: JOBS[family] for family, others in SAME_JOBS.items() for other in others.split()}


def jobs_of(model, ids):
    jobs = []
    with profiling(lambda found, _: jobs.extend(found)):
        model.context().feed(ids)
    return jobs


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_jobs(family, tmp_path):
    variant = family if family in variants.VARIANTS else f"{family}-long"
    jobs = jobs_of(qcandle.load(tiny.write(tmp_path / "m", *tiny.contents(variant))), [1])
    assert [job.name for job in jobs[1:-2]] == JOBS[family]


def test_adapters_add_one_job_before_each_product(tmp_path):
    metadata, tensors = tiny.contents("llama")
    layers = {name: tensor for name, tensor in tensors.items() if name.startswith("blk")}
    adapters = {write_adapter(tmp_path / "a", layers, 4, "llama")[0]: 1.0}
    names = [
        job.name for job in jobs_of(qcandle.load(tiny.write(tmp_path / "m", metadata, tensors), adapters=adapters), [1])
    ]
    assert [name for name in names[1:-2] if name != "adapters"] == JOBS["llama"]
    assert names.count("adapters") == 8


def test_a_prompts_last_layer_goes_on_with_one_row(model):
    first, last = (job.cost for job in jobs_of(model, [1] * 50) if job.name == "ffn_down")
    assert first == 50 * last


def test_what_depends_on_positions_keeps_every_row():
    b = Builder()
    (output,) = only_wanted_rows([b.linear(Rotate(b.linear(b.rows(8), 8), None, 8), 8)])
    assert [value.extent.wanted_only for value in ordered([output])] == [False, False, False, True, True]


@pytest.mark.parametrize(("in_place", "buffers"), [(False, 3), (True, 2)])
def test_a_long_chain_needs_few_buffers(in_place, buffers):
    x = Builder().rows(8)
    for _ in range(5000):
        x = x + Apply(x, "silu")
    owners = shared_buffers(
        in_stages([x]), [x], lambda _: 0, lambda value: getattr(value, "x", None) if in_place else None
    )
    assert len(set(owners.values())) == buffers


def test_a_steps_memory_does_not_grow_with_the_layers(tmp_path, monkeypatch):
    def buffers(layers):
        made.clear()
        qcandle.load(tiny.write(tmp_path / f"{layers}", *tiny.contents("llama", block_count=layers))).context().feed(
            [1, 2]
        )
        return len(made)

    made = []
    new_rows = schedule.new_rows
    monkeypatch.setattr(schedule, "new_rows", lambda *shape: made.append(shape) or new_rows(*shape))
    buffers(2)  # a plan is recorded twice while its kernels are new
    assert buffers(2) == buffers(9) > 0
