"""What a run shows: a bar on a terminal, everywhere a line at each milestone, and at the end a summary."""

import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from qcandle.cli import console
from qcandle.cli.train.curve import loss_curve
from qcandle.training.run import Record, Run

_RECENT = 10  # steps, whose mean is shown


def _recent(history: Sequence[Record]) -> list[Record]:
    return [record for record in history[-_RECENT:] if "loss" in record]


class Display:
    def __init__(self, run: Run, reporter: console.Reporter, *, is_plain_text: bool, quiet: bool) -> None:
        self.is_quiet = quiet
        self._run = run
        self._unit = "windows of plain text" if is_plain_text else "examples"
        self._reporter = reporter
        self._bar = Progress(
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,  # its thread would take a core from the kernels
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=run.schedule.steps)

    def introduce(self) -> None:
        run = self._run
        weights = sum(tensor.values.size for tensor in run.descent.learned.values())
        examples = f"{run.schedule.examples} {self._unit} ({len(run.held_out)} more are held out)"
        self.say(f"training {weights:,} weights on {examples}, in {run.schedule.steps} steps")
        if run.step:
            self.say(f"going on after step {run.step}, from {run.checkpoint.path}")

    def show(self) -> None:
        record = self._run.history[-1]
        status = self._status()
        if "validation_loss" in record:
            self.say(f"{status}, validation loss {record['validation_loss']:.4f}")
        elif record["step"] and self._run.is_at_milestone:
            self.say(status)
        if record["step"] and sys.stderr.isatty() and not self.is_quiet:
            self._reporter.silence()  # a terminal has room for one bar
            self._bar.update(self._task, completed=record["step"], description=status)
            self._bar.start()
            self._bar.refresh()

    def _status(self) -> str:
        place = f"step {self._run.step}/{self._run.schedule.steps}"
        recent = _recent(self._run.history)
        if not recent:
            return place
        loss = fmean(record["loss"] for record in recent)
        seconds = sum(record["seconds"] for record in recent)
        rate = sum(record["tokens"] for record in recent) / seconds
        left = timedelta(seconds=round((self._run.schedule.steps - self._run.step) * seconds / len(recent)))
        return f"{place}, loss {loss:.4f}, {rate:.0f} tokens/s, {left} left"

    def say(self, text: str) -> None:
        if not self.is_quiet:
            self._clear()
            console.notice(text)

    def _clear(self) -> None:
        self._reporter.clear()
        if self._bar.live.is_started:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()


def write_summary(history: Sequence[Record], output: Path) -> None:
    rows = [("training loss", f"{history[1]['loss']:.4f} -> {history[-1]['loss']:.4f}")]
    if "validation_loss" in history[-1]:
        rows += [("validation loss", f"{history[0]['validation_loss']:.4f} -> {history[-1]['validation_loss']:.4f}")]
    rows += [("saved", f"{output} ({console.size(output.stat().st_size)})")]
    console.write(loss_curve(history))
    console.write_table(rows)
