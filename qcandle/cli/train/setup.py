"""From the flags to a `Trainer` and a `Run`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qcandle.cli.fingerprint import contents, flag, model_files
from qcandle.cli.train.data_file import DataFile
from qcandle.cli.train.flags import Data, Learning, Pace, Watching
from qcandle.errors import InputError
from qcandle.integers import ceil_div
from qcandle.progress import Progress
from qcandle.training.checkpoints import Checkpoint
from qcandle.training.data import Encoder, split
from qcandle.training.run import Intervals, Run
from qcandle.training.schedule import Schedule
from qcandle.training.trainer import USUAL_RANK, Trainer

_USUAL_EPOCHS = 3


def new_trainer(model: str, learning: Learning, threads: int | None, progress: Progress) -> Trainer:
    return Trainer(
        model,
        rank=None if learning.is_full else learning.rank or USUAL_RANK,
        alpha=learning.alpha,
        targets=None if learning.targets is None else [name.strip() for name in learning.targets.split(",")],
        learning_rate=learning.learning_rate,
        weight_decay=learning.weight_decay,
        betas=learning.betas,
        max_gradient_norm=learning.max_gradient_norm,
        seed=learning.seed,
        threads=threads,
        device=learning.device,
        from_scratch=learning.from_scratch,
        progress=progress,
    )


def new_run(
    trainer: Trainer,
    files: Sequence[DataFile],
    checkpoint: Path,
    data: Data,
    learning: Learning,
    pace: Pace,
    watching: Watching,
    progress: Progress,
) -> Run:
    """`files` are the data, and perhaps the data for validation."""
    descent = trainer._descent
    encoder = Encoder(trainer.tokenizer, data.raw, data.parse_special)
    examples, *others = (file.examples(descent, encoder, data.length, progress) for file in files)
    if others:
        held_out = others[0]
    else:
        examples, held_out = split(examples, data.validation, learning.seed)

    usual_epochs = 1 if files[0].is_plain_text else _USUAL_EPOCHS
    schedule = _schedule(pace, len(examples), usual_epochs, trainer.learning_rate, learning.seed)
    settings = _settings(trainer._path, data, learning, pace) | {"schedule": schedule._asdict()}
    intervals = Intervals(watching.validate_every or max(10, ceil_div(schedule.steps, 10)), watching.checkpoint_every)
    kept = Checkpoint(checkpoint, settings, may_adjust=watching.resume)
    return Run(descent, examples, held_out, schedule, kept, intervals)


def _schedule(pace: Pace, examples: int, usual_epochs: int, rate: float, seed: int) -> Schedule:
    batch_size = pace.batch_size * pace.accumulate  # the device adds up the gradients of as much as fits at a time
    steps = pace.steps or (pace.epochs or usual_epochs) * ceil_div(examples, batch_size)
    warmup = steps // 20 if pace.warmup is None else pace.warmup
    if warmup > steps:
        raise InputError(f"--warmup is {warmup}, but there are only {steps} steps")
    return Schedule(examples, batch_size, steps, warmup, rate, pace.decay_to, seed)


def _settings(model: Path, data: Data, learning: Learning, pace: Pace) -> dict[str, Any]:
    """All that the weights depend on. Files count by their contents, so they may move.

    Defaults are left out, so that a release with one more flag can go on from an older one's checkpoint.
    """
    settings: dict[str, Any] = {"model": contents(model_files(model))}
    for group in (data, learning, pace):
        for field in dataclasses.fields(group):
            if (value := getattr(group, field.name)) != field.default:
                settings[flag(field.name)] = contents([value]) if isinstance(value, Path) else value
    return settings
