"""`qcandle train`"""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from qcandle.cli import console, options
from qcandle.cli.fingerprint import model_files
from qcandle.cli.train.flags import Data, Learning, Pace, Watching
from qcandle.storage import half_written


def train(
    model: options.Model,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The adapter, or the whole model: GGUF.")],
    threads: options.Threads = None,
    quiet: options.Quiet = False,
    *,
    data: Data,
    learning: Learning,
    pace: Pace,
    watching: Watching,
) -> None:
    """Train a LoRA adapter, or every weight. After Ctrl-C or a kill, the same command goes on where it stopped."""
    from qcandle.cli.train import outputs, setup
    from qcandle.cli.train.data_file import DataFile
    from qcandle.cli.train.display import Display, write_summary
    from qcandle.cli.train.following import follow, stopping_safely
    from qcandle.cli.train.sampler import sampler
    from qcandle.storage import check_apart

    written = outputs.checked(output, watching.log)
    if watching.resume and not outputs.checkpoint_of(output).exists():
        raise BadParameter(f"--resume needs the checkpoint {outputs.checkpoint_of(output)}, which is not there")
    # A checkpoint's can take gigabytes. They are removed at the end, when any that is alive has taken its name.
    leftovers = [partial for path in written for partial in half_written(path)]
    files = [DataFile(path) for path in data.paths]
    with console.Reporter(quiet=quiet) as progress:
        trainer = setup.new_trainer(model, learning, threads, progress)
        check_apart(written, [*data.paths, *model_files(trainer._path)])
        sample = sampler(trainer, watching, is_plain_text=files[0].is_plain_text, raw=data.raw)
        run = setup.new_run(trainer, files, outputs.checkpoint_of(output), data, learning, pace, watching, progress)
        display = Display(run, progress, is_plain_text=files[0].is_plain_text, quiet=quiet)
        with display, stopping_safely(run, display):
            follow(run, display, watching.log, sample)
            trainer.save(output)
    for path in (run.checkpoint.path, *leftovers):
        path.unlink(missing_ok=True)
    write_summary(run.history, output)
