"""sentence-transformers' modules.json: what is done with a model's last states to make a vector or a score."""

from dataclasses import dataclass, field
from pathlib import Path

from qcandle.convert import layout
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Pooling, Translation, add, drop
from qcandle.convert.weights import Weight, read_weights
from qcandle.errors import FormatError, MissingError
from qcandle.text.vocabulary import PREFIX

_POOLINGS = {
    "mean": Pooling.MEAN,
    "mean_tokens": Pooling.MEAN,
    "cls": Pooling.CLS,
    "cls_token": Pooling.CLS,
    "lasttoken": Pooling.LAST,
}
_FLAG = "pooling_mode_"


@dataclass
class Modules:
    pooling: Pooling | None = None
    dense: list[Weight] = field(default_factory=list)
    logit_score: Settings | None = None  # which names the tokens for yes and no


def _settings(folder: Path, module: Settings) -> Settings:
    path = module.get("path", str)
    if not layout.stays_inside(path):
        raise module.refusal("path", "which is no folder of the checkpoint")
    if not (folder / path / layout.CONFIG).exists():
        raise MissingError(f"{folder} has no {path}/{layout.CONFIG}, which {layout.MODULES} names")
    return Settings(Settings.read(folder / path / layout.CONFIG).values, f"{path}/{layout.CONFIG}: ")


def _pooling(settings: Settings) -> Pooling:
    settings.only("include_prompt", [True])
    flagged = [key.removeprefix(_FLAG) for key, is_on in settings.values.items() if key.startswith(_FLAG) and is_on]
    named = settings.values.get("pooling_mode") or flagged
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        found = " and ".join(modes) or "missing"
        raise FormatError(f"{settings.place}the pooling is {found}; GGUF can keep one of mean, cls and lasttoken")
    return _POOLINGS[modes[0]]


def _dense(folder: Path, module: Settings) -> Weight:
    settings = _settings(folder, module).with_defaults(bias=True, activation_function="torch.nn.Tanh")
    settings.only("activation_function", ["torch.nn.modules.linear.Identity"])
    settings.only("bias", [False])
    settings.only("use_residual", [False])
    weight = read_weights(folder / module.get("path", str) / layout.WEIGHTS)["linear.weight"]
    weight.check_unquantized("linear.weight")
    return weight.reshaped(settings.count("out_features"), settings.count("in_features"))


def read_modules(folder: Path) -> Modules:
    modules = Modules()
    is_normalized = False
    for module in Settings.read_list(folder / layout.MODULES):
        match module.get("type", str).rpartition(".")[2]:
            case "Transformer":
                module.only("path", [""])
            case "Pooling" if not modules.pooling:
                modules.pooling = _pooling(_settings(folder, module))
            case "Dense" if modules.pooling and not is_normalized:
                modules.dense.append(_dense(folder, module))
            case "Normalize":  # which is asked for when texts are embedded
                is_normalized = True
            case "LogitScore":
                modules.logit_score = _settings(folder, module)
            case _:
                raise module.refusal("type", "which GGUF cannot keep at that place")
    return modules


def casing(folder: Path, *, is_word_piece: bool) -> dict[str, bool]:
    """sentence-transformers can lowercase a text before its tokenizer sees it. GGUF's key for that is WordPiece's."""
    inputs = Settings.read(folder / layout.INPUT_SETTINGS)
    if not is_word_piece:
        inputs.only("do_lower_case", [False])
    return {PREFIX + "normalizer.lowercase": True} if inputs.get("do_lower_case", bool, False) else {}


def default_prompt(folder: Path) -> str:
    settings = Settings.read(folder / layout.PROMPTS)
    return str(settings.section("prompts").get(settings.get("default_prompt_name", str, ""), str, ""))


def check_other_steps(folder: Path) -> None:
    """sentence-transformers can also put words around a text, and cut its vector."""
    inputs = Settings.read(folder / layout.INPUT_SETTINGS)
    if "message" in inputs.get("modality_config", dict, {}):
        raise inputs.section("modality_config").refusal("message", "but GGUF cannot put each text in a chat template")
    settings = Settings.read(folder / layout.PROMPTS)
    settings.only("truncate_dim", [])
    if default_prompt(folder):
        raise settings.refusal("default_prompt_name", "but GGUF cannot keep a prompt; put it before each text instead")


def check_attention(config: Settings) -> None:
    """Of a decoder that is pooled. gte-Qwen2's own code lets tokens see both ways, and its config need not say so."""
    code = config.section("auto_map")
    if code.values.get("AutoModel") and not config.get("is_causal", bool, False):
        raise code.refusal("AutoModel", 'whose attention may not be causal; if it is, add "is_causal": true')


def _with_dense(translation: Translation, matrices: list[Weight]) -> Translation:
    width = translation.keys["embedding_length"]
    middle = matrices[0].shape[0]
    fits = [matrix.shape for matrix in matrices] == [(middle, width), (width, middle)]
    if translation.architecture != "gemma-embedding" or not fits:
        raise FormatError(f"{layout.MODULES} has a Dense module, which GGUF keeps only as EmbeddingGemma's pair")
    keys = {"dense_2_feat_in": width, "dense_2_feat_out": middle, "dense_3_feat_in": middle, "dense_3_feat_out": width}
    return translation.extended(keys, edits=[add({"dense_2.weight": matrices[0], "dense_3.weight": matrices[1]})])


def pooled(translation: Translation, modules: Modules) -> Translation:
    """A model that is pooled has no use for a head that it was trained with."""
    if not modules.pooling:
        return translation
    translation = translation.extended({"pooling_type": modules.pooling.value}, edits=[drop(r"^cls\.")])
    translation.keys.pop("classifier.output_labels", None)
    return _with_dense(translation, modules.dense) if modules.dense else translation
