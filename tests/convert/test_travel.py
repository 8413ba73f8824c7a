"""PEFT's adapters give its results here, and the checkpoints that are written give ours in transformers."""

import numpy as np
import pytest
from support import talker, tiny, variants
from support.checkpoints import converted, unigram, word_piece, write_modules, write_random
from support.families import CHECKPOINTS, FULL, LOCAL, SIZES

import qcandle
from qcandle.convert.export.families import FAMILIES
from qcandle.convert.export.folder import save_checkpoint
from qcandle.convert.folder import open_folder
from qcandle.convert.merge import merged
from qcandle.progress import silent

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft", "ignore:AutoTokenizer splits")]

IDS = np.random.default_rng(0).integers(5, 55, 70).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 5.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 8.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
GPT2 = {"vocab_size": 270, "n_embd": 96, "n_head": 6, "n_layer": 2, "n_positions": 256}
DECODERS = CHECKPOINTS | {
    "llama": ("LlamaForCausalLM", SIZES | {"head_dim": 32, "rope_scaling": LLAMA3, "attention_bias": True}, {}),
    "llama, tied": ("LlamaForCausalLM", SIZES | {"tie_word_embeddings": True, "rope_scaling": YARN}, {}),
    "mistral": ("MistralForCausalLM", SIZES | {"sliding_window": 9}, {}),
    "qwen2": ("Qwen2ForCausalLM", SIZES | WINDOWS, {}),
    "qwen3": ("Qwen3ForCausalLM", SIZES | {"head_dim": 32}, {}),
    "gpt2": ("GPT2LMHeadModel", GPT2, {}),
    "gpt2, scaled by layer": ("GPT2LMHeadModel", GPT2 | {"scale_attn_by_inverse_layer_idx": True}, {}),
}
ENCODER = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
GEMMA = SIZES | {"use_bidirectional_attention": True, "head_dim": 32, "layer_types": [LOCAL, FULL]}
GEMMA |= {"sliding_window": 8}
ENCODERS = {  # the class, its settings, and its tokenizer
    "bert": ("BertModel", ENCODER, word_piece),
    "xlm-roberta": ("XLMRobertaModel", ENCODER | {"type_vocab_size": 1, "pad_token_id": 1}, unigram),
    "nomic-bert": ("NomicBertModel", ENCODER, word_piece),
    "gemma": ("Gemma3TextModel", GEMMA, None),
}


@pytest.fixture(scope="module")
def torch():
    library = pytest.importorskip("torch")
    threads = library.get_num_threads()
    library.set_num_threads(1)  # the models are tiny
    yield library
    library.set_num_threads(threads)


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def error(found, expected):
    """At all but the worst few positions, where rounding can choose another expert."""
    return np.quantile(np.mean((found - expected) ** 2, axis=1), 0.9) / np.mean(expected**2)


def outputs(model, torch):
    with torch.no_grad():
        return model(torch.tensor([IDS]), use_cache=False)[0][0].numpy()


def logits(path, **options):
    return qcandle.load(path, threads=1, **options).context(max_length=256).feed(IDS, all_logits=True)


def with_adapter(model, folder, torch, **settings):
    """On every matrix and table of tokens that PEFT can adapt, with several ranks and strengths."""
    peft = pytest.importorskip("peft")
    layers = ("Linear", "Conv1D")
    tables = ("wte", "word_embeddings", "embed_tokens", "embed_tokens_per_layer")
    targets = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in layers or name.endswith(tables)
        if not name.endswith("mamba.out_proj")  # which PEFT refuses
    ]
    patterns = {"rank_pattern": {r".*\.1\..*": 5}, "alpha_pattern": {"k_proj|c_fc|key": 1, f"^{targets[-2]}": 9}}
    usual = {"r": 3, "lora_alpha": 4, "target_modules": targets, **patterns}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


def reloaded(file, folder, transformers):
    """No weight may be made up or passed over, but for BERT's pooler, which an embedding model does not use."""
    save_checkpoint(folder, file, "F32", silent, 1)
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    assert [key for keys in report.values() for key in keys if not key.startswith("pooler.")] == []
    return model


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_and_its_adapter_go_there_and_back(tmp_path, torch, transformers, name):
    class_name, settings, options = DECODERS[name]
    model = write_random(tmp_path / "base", class_name, settings, **options)
    path = converted(tmp_path / "base")
    plain = outputs(model, torch)
    assert error(outputs(reloaded(qcandle.open(path), tmp_path / "back", transformers), torch), plain) < 1e-9

    expected = outputs(with_adapter(model, tmp_path / "lora", torch), torch)
    assert error(plain, expected) > 0.01
    assert error(logits(path, adapters={tmp_path / "lora": 1}), expected) < 2e-5
    file = merged(qcandle.open(path), [(tmp_path / "lora/adapter_config.json", 1)])
    assert error(outputs(reloaded(file, tmp_path / "merged", transformers), torch), expected) < 1e-9


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "bias": "all", "lora_dropout": 0.5},
        {"ensure_weight_tying": True},
        {"init_lora_weights": "mica"},
        {"velora_config": {}, "target_modules": ["q_proj"]},
        {"monteclora_config": {}, "target_modules": ["q_proj"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_leave_plain_lora(tmp_path, torch, settings):
    model = write_random(tmp_path, *DECODERS["llama, tied"][:2])
    expected = outputs(with_adapter(model, tmp_path / "lora", torch, **settings), torch)
    assert error(logits(converted(tmp_path), adapters={tmp_path / "lora": 1}), expected) < 2e-5


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_and_its_adapter_go_there_and_back(tmp_path, torch, transformers, name):
    class_name, settings, make_tokenizer = ENCODERS[name]
    model = write_random(tmp_path, class_name, settings)
    if make_tokenizer:
        make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write_modules(tmp_path, ("Pooling", {"pooling_mode_cls_token": True}))
    path = converted(tmp_path)
    expected = outputs(with_adapter(model, tmp_path / "lora", torch), torch)
    ours = qcandle.load(path, adapters={tmp_path / "lora": 1})
    np.testing.assert_allclose(ours.embed([IDS], normalize=False)[0], expected[0], atol=0.01)

    file = merged(qcandle.open(path), [(tmp_path / "lora/adapter_config.json", 1)])
    assert error(outputs(reloaded(file, tmp_path / "back", transformers), torch), expected) < 1e-9
    assert open_folder(tmp_path / "back").metadata[f"{file.metadata['general.architecture']}.pooling_type"] == 2
    text = "Hello,  the lower wall"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back").encode(text) == ours.tokenizer.encode(text)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_a_cross_encoder_keeps_its_scores(tmp_path, torch, transformers, name):
    class_name, settings, make_tokenizer = ENCODERS[name]
    write_random(tmp_path, class_name.replace("Model", "ForSequenceClassification"), settings | {"num_labels": 1})
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    path = converted(tmp_path)
    model = reloaded(qcandle.open(path), tmp_path / "back", transformers)
    pair = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")(["hello"], ["the wall"], return_tensors="pt")
    assert model(**pair).logits.item() == pytest.approx(qcandle.load(path).rerank("hello", ["the wall"])[0], abs=2e-3)


def test_a_reranker_with_no_head_becomes_a_classifier(tmp_path, torch, transformers):
    metadata, tensors = talker.contents("qwen3")
    metadata |= {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    metadata["tokenizer.chat_template.rerank"] = "{query}{document}"
    path = tiny.write(tmp_path / "m", metadata, tensors | {"cls.output.weight": tensors["token_embd.weight"][:2]})
    model = reloaded(qcandle.open(path), tmp_path / "back", transformers)
    score = model(torch.tensor([list(b"ab")])).logits.sigmoid().item()
    assert score == pytest.approx(qcandle.load(path).rerank("a", ["b"])[0], abs=2e-3)


def test_a_template_keeps_an_end_that_is_an_ordinary_token(tmp_path, transformers):
    metadata, tensors = talker.contents()
    metadata |= {"tokenizer.ggml.eos_token_id": ord('"'), "tokenizer.chat_template": "\na{{ eos_token }}b"}
    reloaded(qcandle.open(tiny.write(tmp_path / "m", metadata, tensors)), tmp_path / "back", transformers)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    assert theirs.apply_chat_template([{"role": "user", "content": ""}])["input_ids"] == list(b'\na"b')


OTHERS_FILES = [name for name, (architecture, _, _) in variants.VARIANTS.items() if architecture in FAMILIES]
INEXPRESSIBLE = ("llama-rope-freqs-long", "mixtral", "mixtral-gains", "qwen35-epsilon")


@pytest.mark.parametrize("name", [name for name in OTHERS_FILES if name not in INEXPRESSIBLE])
def test_files_with_llama_cpps_keys_give_the_same_logits(tmp_path, torch, transformers, name):
    metadata, tensors = talker.contents(name)
    if "rope_freqs.weight" in tensors:  # Gemma 4's, in place of random ones
        tensors["rope_freqs.weight"][:] = 1e30
        tensors["rope_freqs.weight"][:3] = 1
    path = tiny.write(tmp_path / "m", metadata, tensors)
    model = reloaded(qcandle.open(path), tmp_path / "back", transformers)
    assert error(outputs(model, torch), logits(path)) < 2e-5
    chat = [{"role": "user", "content": "hello <think>  world"}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    ids = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == qcandle.Tokenizer.from_file(path).encode_chat(chat)
    assert len(theirs) <= model.config.vocab_size
