"""Where a published model and llama.cpp differ, we follow the model, and transformers is the judge."""

import numpy as np
import pytest
from support import graphs, tiny

from qcandle.graph.operations import Combine, ExpertLinear, Route, Spread
from qcandle.models.families import read_config

pytestmark = pytest.mark.slow


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def config_of(name, **changes):
    metadata = tiny.contents(name)[0]
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in changes.items()}
    return read_config({key: value for key, value in metadata.items() if value is not None})


def assert_same_rope(ours, theirs):
    np.testing.assert_allclose(ours.frequencies(), theirs.inv_freq, rtol=1e-5)
    assert ours.magnitude == pytest.approx(theirs.attention_scaling)


def test_gpt_oss_blends_its_frequencies_between_fractions_of_pairs(transformers):
    sizes = {"attention.key_length": 64, "attention.value_length": 64, "rope.freq_base": 150000.0}
    yarn = {"factor": 32.0, "original_context_length": 4096, "yarn_truncate": None}
    config = config_of("gpt-oss", **sizes, **{f"rope.scaling.{key}": value for key, value in yarn.items()})
    theirs = transformers.models.gpt_oss.modeling_gpt_oss.GptOssRotaryEmbedding(transformers.GptOssConfig())
    for layer in config.layers:
        assert_same_rope(layer.rope, theirs)


@pytest.mark.parametrize("all_dimensions", [None, 0.707, 1.0])
def test_deepseeks_scores_grow_with_its_context(transformers, all_dimensions):
    rope = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
    rope |= {"mscale": all_dimensions, "mscale_all_dim": all_dimensions} if all_dimensions else {}
    sizes = {"hidden_size": 48, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "max_position_embeddings": 2048}
    theirs = transformers.DeepseekV3Config(rope_parameters=rope, num_attention_heads=3, num_key_value_heads=3, **sizes)
    module = transformers.models.deepseek_v3.modeling_deepseek_v3
    ours = config_of("deepseek2", **{"rope.scaling.yarn_log_multiplier": all_dimensions and all_dimensions / 10})
    assert_same_rope(ours.layers[0].rope, module.DeepseekV3RotaryEmbedding(theirs))
    assert ours.query_scale == pytest.approx(module.DeepseekV3Attention(theirs, 0).scaling)


@pytest.mark.parametrize("device", ["cpu", "numba"])
def test_deepseek_v2_judges_a_group_by_its_best_expert(device):
    """So the best expert of all is always chosen. By the sum of its best two, its group would sometimes lose."""
    groups = config_of("deepseek2", expert_gating_func=1).expert_groups

    def answers(groups):
        b = graphs.Builder()
        routes = Route(b.rows(6), 1, 1.0, groups=groups)
        weight = b.parameter(6, 8, 8)
        return graphs.run(device, [Combine(ExpertLinear(Spread(b.rows(8), routes), routes, weight), routes)], b.tensors)

    np.testing.assert_array_equal(answers(groups), answers(None))
    assert not np.array_equal(answers(config_of("deepseek2").expert_groups), answers(None))
