"""What makes a checkpoint an embedding model or a reranker is kept, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from support.checkpoints import converted, word_piece, write_checkpoint, write_json, write_modules

import qcandle
from qcandle import QcandleError
from qcandle.convert.folder import open_folder
from qcandle.convert.sources import resolve
from qcandle.progress import silent

MEAN = ("Pooling", {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False})
LOGIT_SCORE = ("LogitScore", {"true_token_id": 1, "false_token_id": 2})
DENSE = {
    "in_features": 96,
    "out_features": 96,
    "bias": False,
    "activation_function": "torch.nn.modules.linear.Identity",
}


@pytest.mark.parametrize(
    ("settings", "pooling"),
    [
        (MEAN[1], "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_lasttoken": True, "include_prompt": True}, "last"),
        ({"pooling_mode": "lasttoken"}, "last"),
    ],
)
def test_the_pooling_is_the_default(tmp_path, settings, pooling):
    write_checkpoint(tmp_path, "qwen3", tie_word_embeddings=False)  # and yet it has no head, nor needs one
    write_modules(tmp_path, ("Pooling", settings), ("Normalize", {}))
    model = qcandle.load(converted(tmp_path))
    agreeing = [p for p in ("mean", "cls", "last") if np.array_equal(model.embed("abc"), model.embed("abc", pooling=p))]
    assert agreeing == [pooling]


@pytest.mark.parametrize(
    ("modules", "saying"),
    [
        ([("Pooling", {"pooling_mode_max_tokens": True})], "1_Pooling/config.json: the pooling is max_tokens"),
        ([("Pooling", MEAN[1] | {"pooling_mode_cls_token": True})], "mean_tokens and cls_token"),
        ([("Pooling", {"pooling_mode": "weightedmean"})], "weightedmean"),
        ([("Pooling", {})], "the pooling is missing"),
        ([("Pooling", MEAN[1] | {"include_prompt": False})], "include_prompt is false"),
        ([MEAN, ("LayerNorm", {})], "models.LayerNorm"),
        ([MEAN, MEAN], "models.Pooling"),
        ([("Dense", DENSE), MEAN], "models.Dense"),
        ([MEAN, ("Normalize", {}), ("Dense", DENSE)], "models.Dense"),
        ([MEAN, ("Dense", DENSE)], "has a Dense module"),
        ([MEAN, ("Dense", DENSE | {"bias": True})], "2_Dense/config.json: bias"),
        ([MEAN, ("Dense", DENSE | {"use_residual": True})], "use_residual"),
        ([MEAN, ("Dense", DENSE | {"activation_function": None})], "activation_function is .*Tanh"),
    ],
)
def test_a_module_that_cannot_be_kept_is_named(tmp_path, modules, saying):
    write_checkpoint(tmp_path)
    write_modules(tmp_path, *modules)
    for folder in tmp_path.glob("*_Dense"):
        save_file({"linear.weight": np.eye(96, dtype="f4")}, folder / "model.safetensors")
    with pytest.raises(QcandleError, match=saying):
        open_folder(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "saying"),
    [
        ("modules.json", {"type": "Pooling"}, "must hold a list"),
        ("modules.json", [{"type": "Pooling", "path": "../other"}], "no folder of the checkpoint"),
        ("modules.json", [{"type": "Pooling", "path": "9_Pooling"}], "has no 9_Pooling/config.json"),
        ("modules.json", [{"type": "Transformer", "path": "0_Other"}], "0_Other"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}}, "chat template"),
        ("config_sentence_transformers.json", {"truncate_dim": 64}, "truncate_dim"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q", "prompts": {"q": "q: "}}, "default_prompt"),
    ],
)
def test_so_is_a_file_that_cannot_be_followed(tmp_path, file, content, saying):
    write_checkpoint(tmp_path)
    write_modules(tmp_path, MEAN)
    write_json(tmp_path / file, content)
    with pytest.raises(QcandleError, match=saying):
        open_folder(tmp_path)


def test_a_quantized_dense_module_is_refused(tmp_path):
    write_checkpoint(tmp_path)
    write_modules(tmp_path, MEAN, ("Dense", DENSE))
    save_file({"linear.weight": np.eye(96, dtype="i1")}, tmp_path / "2_Dense/model.safetensors")
    with pytest.raises(QcandleError, match="the I8 tensor"):
        open_folder(tmp_path)


def test_texts_are_lowercased_for_a_cased_tokenizer(tmp_path):
    write_checkpoint(tmp_path)
    write_modules(tmp_path, MEAN)
    theirs = word_piece(lowercase=False)
    theirs.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    text = "Hello THE Caf\xc9"  # whose accent stays
    assert qcandle.Tokenizer.from_file(converted(tmp_path)).encode(text) == theirs.encode(text.lower()).ids


def test_a_decoder_that_embeds_by_its_own_code_must_say_that_it_is_causal(tmp_path):
    own_code = {"AutoModel": "modeling_qwen.Qwen2Model"}
    write_checkpoint(tmp_path, auto_map=own_code)
    assert "llama.pooling_type" not in open_folder(tmp_path).metadata
    write_modules(tmp_path, MEAN)
    with pytest.raises(QcandleError, match=r"auto_map\.AutoModel .* may not be causal"):
        open_folder(tmp_path)
    write_checkpoint(tmp_path, auto_map=own_code, is_causal=True)
    assert open_folder(tmp_path).metadata["llama.pooling_type"] == 1


def test_another_pooling_is_converted_again(tmp_path, monkeypatch):
    monkeypatch.setattr("qcandle.convert.sources.cache_folder", lambda: tmp_path / "cache")
    write_checkpoint(tmp_path / "hf")
    write_modules(tmp_path / "hf", MEAN)
    before = qcandle.load(tmp_path / "hf").metadata["llama.pooling_type"]
    write_json(tmp_path / "hf/1_Pooling/config.json", {"pooling_mode": "cls"})
    assert (before, qcandle.load(tmp_path / "hf").metadata["llama.pooling_type"]) == (1, 2)


@pytest.mark.parametrize(
    ("path", "title", "is_reranker"),
    [
        ("Qwen3-Reranker-0.6B", None, True),
        ("models--Qwen--Qwen3-Reranker-4B/snapshots/abc", None, True),
        ("mine", "# Qwen3-Reranker-8B", True),
        ("Qwen3-Reranker/chat", "# Qwen3-0.6B\n\nSee also\n# Qwen3-Reranker-8B", False),
    ],
)
def test_a_qwen3_reranker_is_known_by_its_name(tmp_path, path, title, is_reranker):
    folder = tmp_path / path
    _, tensors = write_checkpoint(folder, "qwen3")
    described = json.loads((folder / "tokenizer.json").read_text())
    described["added_tokens"] = []
    described["model"]["vocab"] |= {"no": 260, "yes": 261}
    tokenizers.Tokenizer.from_str(json.dumps(described)).save(str(folder / "tokenizer.json"))
    if title:
        (folder / "README.md").write_text(f"---\nlicense: mit\n---\n{title}\n")
    file = open_folder(folder)
    assert ("cls.output.weight" in file.tensors, "qwen3.pooling_type" in file.metadata) == (is_reranker, is_reranker)
    if is_reranker:
        np.testing.assert_array_equal(file.tensors["cls.output.weight"], tensors["token_embd.weight"][[261, 260]])


def test_a_reranker_does_all_that_the_decoder_did(tmp_path):
    write_checkpoint(tmp_path / "plain", "qwen3")
    shutil.copytree(tmp_path / "plain", tmp_path / "Qwen3-Reranker")
    write_modules(tmp_path / "Qwen3-Reranker", LOGIT_SCORE)
    plain, reranker = (qcandle.load(converted(tmp_path / name)) for name in ("plain", "Qwen3-Reranker"))
    uses = [
        lambda model: model.context().feed([5, 6, 7]),
        lambda model: model.context().hidden_states([5, 6, 7]),
        lambda model: model.score("a", ["b c"])[0].logprob,
        lambda model: model.generate("a", max_tokens=3, temperature=0).tokens,
        lambda model: model.embed(["a cat"]),
    ]
    for use in uses:
        np.testing.assert_array_equal(use(reranker), use(plain))
    assert 0 < reranker.rerank("a", ["b"])[0] < 1


@pytest.mark.parametrize("family", ["qwen3", "qwen2"])
def test_an_untied_embedder_without_its_head_does_not_generate(tmp_path, family):
    write_checkpoint(tmp_path, family, tie_word_embeddings=False)
    weights = tmp_path / "model.safetensors"
    save_file({name: array.copy() for name, array in load_file(weights).items() if "lm_head" not in name}, weights)
    write_modules(tmp_path, MEAN)
    model = qcandle.load(converted(tmp_path))
    assert np.linalg.norm(model.embed("a")) == pytest.approx(1)
    with pytest.raises(QcandleError, match="without its head: it can embed"):
        model.generate("a")


@pytest.mark.parametrize("no", [2, None])
def test_a_reranker_whose_prompt_is_unknown_stays_a_decoder(tmp_path, no):
    write_checkpoint(tmp_path, "qwen3")
    plain = open_folder(tmp_path)
    write_modules(tmp_path, ("LogitScore", {"true_token_id": 1, "false_token_id": no}))
    with pytest.warns(UserWarning, match="not rerank"):
        file = open_folder(tmp_path)
    assert (file.metadata, file.tensors.keys()) == (plain.metadata, plain.tensors.keys())


def test_a_title_that_makes_a_reranker_converts_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr("qcandle.convert.sources.cache_folder", lambda: tmp_path / "cache")
    write_checkpoint(tmp_path / "hf", "qwen3")
    write_modules(tmp_path / "hf", LOGIT_SCORE)
    with pytest.warns(UserWarning, match="not rerank"):
        before = resolve(tmp_path / "hf", silent, 1)
    (tmp_path / "hf/README.md").write_text("# Qwen3-Reranker-mine")
    after = resolve(tmp_path / "hf", silent, 1)
    assert ["cls.output.weight" in qcandle.open(path).tensors for path in (before, after)] == [False, True]


@pytest.mark.parametrize(("name", "instruction"), [(None, "Given a web search query"), ("law", "Find the statute\n")])
def test_a_rerankers_default_prompt_is_its_instruction(tmp_path, name, instruction):
    write_checkpoint(tmp_path, "qwen3", _name_or_path="Qwen/Qwen3-Reranker-4B")
    write_modules(tmp_path, LOGIT_SCORE)
    settings = {"default_prompt_name": name, "prompts": {"law": "Find the statute"}}
    write_json(tmp_path / "config_sentence_transformers.json", settings)
    assert f"<Instruct>: {instruction}" in open_folder(tmp_path).metadata["tokenizer.chat_template.rerank"]
