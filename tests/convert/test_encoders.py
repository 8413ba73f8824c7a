"""Embedding models and rerankers give transformers' vectors and scores, in qcandle and in llama.cpp."""

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from support.checkpoints import converted, unigram, word_piece, write_json, write_modules, write_random

import qcandle

pytestmark = pytest.mark.slow

TEXTS = ["Hello world, the old lower wall", "a", "the well was low " * 4]
QUERY = "hello there"
SIZES = {"vocab_size": 270, "hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "max_position_embeddings": 514}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 32}
ROBERTA = SIZES | {"type_vocab_size": 1, "pad_token_id": 1}
GEMMA = DECODER | {"use_bidirectional_attention": True, "sliding_window": 8, "query_pre_attn_scalar": 20}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
POOLINGS = {"mean_tokens": lambda x: x.mean(0), "cls_token": lambda x: x[0], "lasttoken": lambda x: x[-1]}


def with_end_token(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = [("<|im_start|>", 260)]  # not the EOS that its settings name, as in Qwen3's embedding models
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <|im_start|>", special_tokens=end)
    return tokenizer


EMBEDDERS = {  # the class, its settings, its tokenizer, its pooling, and how it is saved
    "bert": ("BertModel", SIZES, word_piece, "mean_tokens", {}),
    "bert for masked words": ("BertForMaskedLM", SIZES | {"hidden_act": "gelu_new"}, word_piece, "cls_token", {}),
    "xlm-roberta": ("XLMRobertaModel", ROBERTA, unigram, "cls_token", {}),
    "nomic-bert": ("NomicBertModel", SIZES, word_piece, "mean_tokens", {}),
    "nomic-bert as in memory": ("NomicBertModel", SIZES, word_piece, "mean_tokens", {"save_original_format": False}),
    "gemma": ("Gemma3TextModel", GEMMA, None, "mean_tokens", {}),
    "qwen3": ("Qwen3Model", DECODER, None, "lasttoken", {}),
}
CROSS_ENCODERS = {
    "bert": ("BertForSequenceClassification", SIZES, word_piece),
    "xlm-roberta": ("XLMRobertaForSequenceClassification", ROBERTA, unigram),
}


def run(model, ids, **inputs):
    torch = pytest.importorskip("torch")
    return model(torch.tensor([ids]), **{name: torch.tensor([values]) for name, values in inputs.items()})[0][0].numpy()


def write_tokenizer(folder, make):
    tokenizer = make() if make else with_end_token(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_embedder(folder, name):
    """Return the vectors of the texts."""
    class_name, settings, make_tokenizer, pooling, options = EMBEDDERS[name]
    model = write_random(folder, class_name, settings, **options).base_model
    tokenizer = write_tokenizer(folder, make_tokenizer)
    vectors = np.array([POOLINGS[pooling](run(model, tokenizer.encode(text).ids)) for text in TEXTS])
    shapes = [(128, 96), (96, 128)] if name == "gemma" else []
    dense = [("Dense", LINEAR | {"out_features": rows, "in_features": columns}) for rows, columns in shapes]
    write_modules(folder, ("Pooling", {f"pooling_mode_{pooling}": True}), *dense, ("Normalize", {}))
    for index, shape in enumerate(shapes, 2):
        matrix = np.random.default_rng(index).normal(0, 0.1, shape).astype("f4")
        save_file({"linear.weight": matrix}, folder / f"{index}_Dense/model.safetensors")
        vectors = vectors @ matrix.T
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def llama_cpp_model(folder):
    return pytest.importorskip("llama_cpp").Llama(
        str(converted(folder)), embedding=True, n_threads_batch=1, verbose=False
    )


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors(tmp_path, name):
    expected = write_embedder(tmp_path, name)
    np.testing.assert_allclose(qcandle.load(converted(tmp_path)).embed(TEXTS), expected, atol=1e-3)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_in_llama_cpp(tmp_path, name):
    pytest.importorskip("llama_cpp")
    expected = write_embedder(tmp_path, name)
    model = llama_cpp_model(tmp_path)
    np.testing.assert_allclose([model.embed(text, normalize=True) for text in TEXTS], expected, atol=2e-3)


def test_berts_values_are_not_quantized_unless_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("qcandle.convert.sources.cache_folder", lambda: tmp_path / "cache")
    expected = write_embedder(tmp_path / "hf", "bert")
    assert np.sum(qcandle.load(tmp_path / "hf").embed(TEXTS) * expected, axis=1).min() > 0.999
    tensors = qcandle.open(next(tmp_path.glob("cache/converted/*"))).tensors
    assert [tensors[f"blk.1.attn_{part}.weight"].dtype for part in "kv"] == ["Q8_0", "F16"]


def test_nomics_own_keys(tmp_path):
    expected = write_embedder(tmp_path, "nomic-bert")
    config = {"model_type": "nomic_bert", "n_embd": 96, "n_head": 6, "n_inner": 128, "n_layer": 2, "n_positions": 8192}
    config |= {"activation_function": "swiglu", "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "prenorm": False}
    write_json(tmp_path / "config.json", config | {"rotary_scaling_factor": None, "layer_norm_epsilon": 1e-12})
    model = qcandle.load(converted(tmp_path))
    assert model.context_length == 2048
    np.testing.assert_allclose(model.embed(TEXTS), expected, atol=1e-3)


@pytest.mark.parametrize("name", CROSS_ENCODERS)
def test_scores_of_cross_encoders(tmp_path, name):
    class_name, settings, make_tokenizer = CROSS_ENCODERS[name]
    model = write_random(tmp_path, class_name, settings | {"num_labels": 1})
    tokenizer = write_tokenizer(tmp_path, make_tokenizer)
    pairs = [tokenizer.encode(QUERY, text) for text in TEXTS]
    expected = [run(model, pair.ids, token_type_ids=pair.type_ids)[0] for pair in pairs]
    np.testing.assert_allclose(qcandle.load(converted(tmp_path)).rerank(QUERY, TEXTS), expected, atol=2e-3)


@pytest.mark.parametrize("form", ["tied", "untied", "classifier"])
def test_scores_of_qwen3s_rerankers(tmp_path, form):
    folder = tmp_path / "Qwen3-Reranker-tiny"
    model = write_random(folder, "Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": form == "tied"})
    yes, no = 121, 110
    write_modules(folder, ("LogitScore", {"true_token_id": yes, "false_token_id": no}))
    if form == "classifier":
        tensors = load_file(folder / "model.safetensors")
        head = tensors.pop("lm_head.weight")
        save_file(tensors | {"score.weight": head[[yes]] - head[[no]]}, folder / "model.safetensors")
    ours = qcandle.load(converted(folder))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [ours.metadata["tokenizer.chat_template.rerank"].format(query=QUERY, document=text) for text in TEXTS]
    logits = np.array([run(model, tokenizer.encode(prompt).ids)[-1] for prompt in prompts])
    np.testing.assert_allclose(ours.rerank(QUERY, TEXTS), 1 / (1 + np.exp(logits[:, no] - logits[:, yes])), atol=2e-3)
    if form == "classifier":
        with pytest.raises(qcandle.QcandleError, match="cannot generate"):
            ours.context()
    else:
        np.testing.assert_allclose(ours.context().feed(tokenizer.encode(prompts[0]).ids), logits[0], atol=0.02)
