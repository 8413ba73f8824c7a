"""The flags of `qcandle train`, in groups. Making a group refuses those that contradict each other."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

_DATA = "Data"
_LEARNING = "What is trained, and how"
_PACE = "Steps"
_WATCHING = "Along the way"


def _flag(panel: str, help: str, *names: str, **details: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **details)


def _check_share(flag: str, share: float | None) -> None:
    if share is not None and not 0 <= share <= 1:  # Typer's own limits let NaN through
        raise BadParameter(f"{flag} is a share from 0 to 1, not {share}")


@dataclasses.dataclass
class Data:
    data: Annotated[
        Path, _flag(_DATA, "Plain text, or JSON Lines of text, messages, or prompt and completion.", metavar="FILE")
    ]
    validation: Annotated[
        float | None, _flag(_DATA, "The share to hold out. Default: 0.1, but at most 32 examples.", metavar="SHARE")
    ] = None
    validation_data: Annotated[Path | None, _flag(_DATA, "Validate on this file instead.", metavar="FILE")] = None
    length: Annotated[
        int | None,
        _flag(_DATA, "Tokens in a window of plain text (64), or at most in an example (the context).", min=1),
    ] = None
    raw: Annotated[bool, _flag(_DATA, "A completion continues its prompt, with no chat template.", "--raw")] = False
    parse_special: Annotated[
        bool, _flag(_DATA, "Read control tokens in text that is not a message.", "--parse-special")
    ] = False

    def __post_init__(self) -> None:
        _check_share("--validation", self.validation)
        if self.validation is not None and self.validation_data is not None:
            raise BadParameter("give either --validation or --validation-data")

    @property
    def paths(self) -> list[Path]:
        return [self.data] if self.validation_data is None else [self.data, self.validation_data]


@dataclasses.dataclass
class Learning:
    rank: Annotated[int | None, _flag(_LEARNING, "Of the adapter. Default: 16.", min=1)] = None
    alpha: Annotated[float | None, _flag(_LEARNING, "The adapter's scale is alpha / rank. Default: the rank.")] = None
    targets: Annotated[
        str | None, _flag(_LEARNING, "Such as attn_q,attn_v. Default: every layer matrix.", metavar="NAMES")
    ] = None
    full: Annotated[bool, _flag(_LEARNING, "Train every weight, in float32.", "--full")] = False
    from_scratch: Annotated[bool, _flag(_LEARNING, "As --full, from random weights.", "--from-scratch")] = False
    learning_rate: Annotated[
        float | None, _flag(_LEARNING, "At its peak. Default: 1e-3, or 1e-4 with --full.", "--learning-rate", "--lr")
    ] = None
    weight_decay: Annotated[float, _flag(_LEARNING, "AdamW's.", min=0)] = 0.0
    betas: Annotated[tuple[float, float], _flag(_LEARNING, "AdamW's.")] = (0.9, 0.999)
    max_gradient_norm: Annotated[float, _flag(_LEARNING, "Clip the gradients to it; 0 for no limit.", min=0)] = 1.0
    seed: Annotated[int, _flag(_LEARNING, "Of the first weights, the split and the order.", min=0)] = 0
    device: Annotated[str, _flag(_LEARNING, "cpu, or numba: plain kernels in float64, exact and slower.")] = "cpu"

    def __post_init__(self) -> None:
        if self.is_full and (self.rank is not None or self.alpha is not None):
            raise BadParameter("--rank and --alpha are an adapter's, and have no place when every weight is trained")
        if self.from_scratch and self.targets is not None:
            raise BadParameter("--from-scratch trains every weight, so it takes no --targets")

    @property
    def is_full(self) -> bool:
        return self.full or self.from_scratch


@dataclasses.dataclass
class Pace:
    epochs: Annotated[int | None, _flag(_PACE, "Default: 3, or 1 for plain text.", min=1)] = None
    steps: Annotated[int | None, _flag(_PACE, "In place of --epochs.", min=1)] = None
    batch_size: Annotated[int, _flag(_PACE, "Examples, or windows of text.", min=1)] = 4
    accumulate: Annotated[int, _flag(_PACE, "Batches whose gradients make one step.", min=1)] = 1
    warmup: Annotated[
        int | None, _flag(_PACE, "Steps over which the learning rate rises. Default: a twentieth.", min=0)
    ] = None
    decay_to: Annotated[
        float, _flag(_PACE, "The share of the rate at which its cosine ends; 1 keeps it constant.", metavar="SHARE")
    ] = 0.1

    def __post_init__(self) -> None:
        _check_share("--decay-to", self.decay_to)
        if self.epochs is not None and self.steps is not None:
            raise BadParameter("give either --epochs or --steps")


@dataclasses.dataclass
class Watching:
    """A checkpoint does not depend on these, so a run may go on with others."""

    log: Annotated[Path | None, _flag(_WATCHING, "Write a line of JSON for each step.", metavar="FILE")] = None
    validate_every: Annotated[
        int | None, _flag(_WATCHING, "Steps between validations and samples. Default: a tenth, at least 10.", min=1)
    ] = None
    checkpoint_every: Annotated[
        int | None, _flag(_WATCHING, "Steps between checkpoints. Default: a minute's worth.", min=1)
    ] = None
    resume: Annotated[
        bool, _flag(_WATCHING, "Go on from the checkpoint with another learning rate or clipping.", "--resume")
    ] = False
    sample: Annotated[
        str | None, _flag(_WATCHING, "Answer this as it goes. Plain text is sampled even without it.", metavar="PROMPT")
    ] = None
    sample_tokens: Annotated[int | None, _flag(_WATCHING, "Default: 64; 0 for no sample.", min=0)] = None
