"""Following a run to its end, or to a stop from which it can go on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qcandle.cli.train.display import Display
from qcandle.cli.train.log import Log
from qcandle.errors import AccessError, DivergenceError
from qcandle.training.run import Run


def follow(run: Run, display: Display, log_path: Path | None, sample: Callable[[int], str] | None) -> None:
    log = log_path and Log(log_path, run.history[:-1])
    display.introduce()
    for record in run.records():
        if log:
            log.add(record)
        display.show()
        if sample and run.step and run.is_at_milestone and not display.is_quiet:
            display.say(f"sample: {sample(run.step)}")


@contextmanager
def stopping_safely(run: Run, display: Display) -> Iterator[None]:
    """Ctrl-C, or a file that cannot be written, should not cost the steps since the last checkpoint."""
    try:
        yield
    except (KeyboardInterrupt, AccessError):
        run.save_if_sound()
        if run.saved_step:
            display.say(f"stopped; the same command goes on after step {run.saved_step}, from {run.checkpoint.path}")
        raise
    except DivergenceError as error:
        if not run.saved_step:
            raise
        kept = f"the checkpoint of step {run.saved_step} is kept in {run.checkpoint.path}"
        raise DivergenceError(f"{error}; {kept}, and --resume goes on from it") from None
