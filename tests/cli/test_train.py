import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import typer
from support import talker, tiny
from support.processes import QCANDLE, fails, run, run_python

import qcandle
from qcandle.cli.main import app
from qcandle.files.safetensors_writer import save_safetensors
from qcandle.storage import replacing
from qcandle.training.descent import Descent

HERE = Path(__file__).parent
PAIRS = [{"prompt": f"{number}?", "completion": f"{number} it is"} for number in range(12)]
SAMPLE_FLAGS = "--rank", 1, "--targets", "blk.1.attn_k", "--steps", 6  # of the stored checkpoint, after step 3
RUINOUS = {"learning_rate": 1e38, "weight_decay": 1.0}


def write_lines(path, entries):
    path.write_bytes("".join(json.dumps(entry) + "\n" for entry in entries).encode())
    return path


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def without_times(path):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in records(path)]


class Folder:
    """A run's files. `train` stays in this process, which spares a start each time."""

    def __init__(self, path, model):
        self.model = model
        self.data = write_lines(path / "data.jsonl", PAIRS)
        self.output = path / "out.gguf"
        self.log = path / "log.jsonl"
        self.checkpoint = path / "out.gguf.checkpoint.safetensors"

    def arguments(self, *flags):
        usual = "train", self.model, "--data", self.data, "--output", self.output, "--log", self.log, "--threads", 1
        return list(map(str, (*usual, *flags)))

    def train(self, *flags):
        return app(self.arguments(*flags), standalone_mode=False)

    def refuses(self, *flags, saying):
        with pytest.raises((qcandle.QcandleError, typer.BadParameter), match=saying):
            self.train(*flags)

    def results(self):
        return self.output.read_bytes(), without_times(self.log)


@pytest.fixture
def folder(tmp_path, talker_path):
    return Folder(tmp_path, talker_path)


def interrupt(monkeypatch, method, after):
    """Ctrl-C, as that method ends for the first time with so many steps taken."""
    original = getattr(Descent, method)

    def interrupted(descent, *arguments):
        result = original(descent, *arguments)
        if descent.steps == after:
            monkeypatch.setattr(Descent, method, original)
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Descent, method, interrupted)


def test_an_adapter_teaches_an_answer(folder, capsys):
    write_lines(folder.data, [{"prompt": "hi", "completion": "\x1b[red]"}] * 10)
    folder.train("--steps", 40, "--batch-size", 1, "--accumulate", 2, "--lr", 0.01, "--sample", "hi")
    out, err = capsys.readouterr()
    model = qcandle.load(folder.model, adapters={folder.output: 1})
    done = model.generate([{"role": "user", "content": "hi"}], temperature=0, max_tokens=20)
    assert (done.text, done.finish_reason) == ("\x1b[red]", "stop")
    assert err.endswith("sample: \\x1b[red]\n")
    assert "on 9 examples (1 more are held out), in 40 steps" in err

    log = records(folder.log)
    assert [record["step"] for record in log] == list(range(41))
    assert [record["step"] for record in log if "validation_loss" in record] == [0, 10, 20, 30, 40]
    assert [log[step]["learning_rate"] for step in (1, 2, 40)] == pytest.approx([0.005, 0.01, 0.001])
    assert log[1]["tokens"] == 2 * log[5]["tokens"] == 2 * (len(done.prompt_tokens) + len(done.tokens))
    top, *_, bottom = out.splitlines()[:10]
    assert (top.split("|")[1][0], bottom[-1]) == ("o", "o")
    assert f"{log[0]['validation_loss']:.4f} -> {log[-1]['validation_loss']:.4f}" in out
    assert not folder.checkpoint.exists()


def test_plain_text_from_scratch(folder, capsys):
    folder.data = folder.data.with_name("story.txt")
    folder.data.write_text("0123456789" * 130)
    folder.train("--from-scratch", "--epochs", 6, "--lr", 0.01, "--sample-tokens", 5)
    log = records(folder.log)
    assert (log[1]["tokens"], len(log), log[-1]["epoch"]) == (4 * 64, 31, 6)
    assert log[0]["validation_loss"] == pytest.approx(5.57, abs=0.3)  # any of the 263 tokens
    assert capsys.readouterr().err.count("\nsample: ") == 3
    assert qcandle.load(folder.output).generate("567", temperature=0, max_tokens=6).text == "890123"


@pytest.mark.parametrize(("method", "after", "saved"), [("prepare_step", 5, 5), ("take_step", 6, 4), ("loss", 3, 3)])
def test_ctrl_c_changes_no_bit(folder, monkeypatch, capsys, method, after, saved):
    flags = "--steps", 8, "--checkpoint-every", 4, "--validate-every", 3
    folder.train(*flags)
    expected = folder.results()
    folder.output.unlink()
    interrupt(monkeypatch, method, after)
    assert (folder.train(*flags), folder.output.exists()) == (130, False)
    folder.train(*flags, "--threads", 2)
    assert f"going on after step {saved}," in capsys.readouterr().err
    assert folder.results() == expected


@pytest.mark.parametrize(
    "ending", ["SIGKILL", pytest.param("SIGINT", marks=pytest.mark.slow)] if sys.platform != "win32" else ["SIGTERM"]
)
def test_a_killed_run_goes_on(folder, capsys, ending):
    flags = "--steps", 60, "--checkpoint-every", 2, "--batch-size", 2
    folder.train(*flags)
    expected = folder.results()
    folder.output.unlink()
    with subprocess.Popen([*QCANDLE, *folder.arguments(*flags)], stderr=subprocess.PIPE) as process:
        while not folder.checkpoint.exists() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(getattr(signal, ending))
        assert b"Traceback" not in process.communicate()[1]
    assert not folder.output.exists()
    folder.train(*flags)
    assert "going on after step" in capsys.readouterr().err
    assert folder.results() == expected


def test_ctrl_c_in_the_last_save_loses_no_step(folder, monkeypatch, capsys):
    folder.train("--steps", 2)
    expected = folder.results()
    with monkeypatch.context() as patch:
        patch.setattr(qcandle.Trainer, "save", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        assert folder.train("--steps", 2) == 130
    folder.train("--steps", 2)
    assert "going on after step 2," in capsys.readouterr().err
    assert folder.results() == expected


def test_what_a_kill_left_half_written_is_removed(folder, tmp_path):
    folder.output = tmp_path / f"[a]{'x' * 60}.gguf"
    for path in (Path(f"{folder.output}.checkpoint.safetensors"), folder.log, tmp_path / "another.gguf"):
        with replacing(path) as file:
            pass
        path.rename(file.name)
    folder.train("--steps", 1)
    assert list(tmp_path.glob("*.partial")) == [Path(file.name)]


def test_a_stored_checkpoint_goes_on_only_with_its_own_run(folder, tmp_path):
    sample = HERE / "checkpoint_v1.safetensors"
    shutil.copy(sample, folder.checkpoint)
    folder.refuses(*SAMPLE_FLAGS, "--seed", 1, saying="another --seed; use the same, or remove it")
    folder.refuses(*SAMPLE_FLAGS[2:], saying="another --rank")
    other_data = write_lines(tmp_path / "other.jsonl", PAIRS[::-1])
    folder.refuses(*SAMPLE_FLAGS, "--data", other_data, saying="another --data")
    model = folder.model
    folder.model = tiny.write(tmp_path / "other.gguf", *talker.contents())
    folder.refuses(*SAMPLE_FLAGS, saying="another model")
    assert folder.checkpoint.read_bytes() == sample.read_bytes()

    folder.model = shutil.copy(model, tmp_path / "moved.gguf")
    folder.train(*SAMPLE_FLAGS)
    resumed = qcandle.open(folder.output).tensors
    folder.train(*SAMPLE_FLAGS)
    for name, tensor in qcandle.open(folder.output).tensors.items():
        assert resumed[name].dequantize() == pytest.approx(tensor.dequantize(), abs=1e-3)  # as CPUs differ


def test_a_damaged_or_foreign_checkpoint(folder):
    whole = (HERE / "checkpoint_v1.safetensors").read_bytes()
    for content, saying in [
        (whole[:-9], "is damaged, or is not a checkpoint"),
        (whole[:-4] + b"1234", "its checksum is wrong"),
        (whole.replace(b'"version": "1"', b'"version": "2"'), "format version 2, and this qcandle reads 1"),
    ]:
        folder.checkpoint.write_bytes(content)
        folder.refuses(*SAMPLE_FLAGS, saying=saying)
    save_safetensors(folder.checkpoint, {}, {})
    folder.refuses(saying="is not a checkpoint; move it")


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(folder, monkeypatch, capsys):
    flags = "--steps", 6, "--checkpoint-every", 1
    folder.train(*flags)
    expected = folder.results()
    folder.output.unlink()
    take_step = Descent.take_step

    def overflow(descent, update):
        take_step(descent, update._replace(learning_rate=1e38) if update.step == 4 else update)

    with monkeypatch.context() as patch:
        patch.setattr(Descent, "take_step", overflow)
        folder.refuses(*flags, saying="is not finite in step 5.*the checkpoint of step 3 is kept")
    assert not folder.output.exists()
    folder.train(*flags)
    assert "going on after step 3," in capsys.readouterr().err
    assert folder.results() == expected


def test_ctrl_c_keeps_no_weights_that_have_diverged(folder, monkeypatch):
    sample = HERE / "checkpoint_v1.safetensors"
    shutil.copy(sample, folder.checkpoint)
    prepare_step = Descent.prepare_step

    def stop_after_step_4(descent, *arguments):
        if descent.steps == 4:
            raise KeyboardInterrupt
        return prepare_step(descent, *arguments)

    take_step = Descent.take_step
    monkeypatch.setattr(Descent, "take_step", lambda descent, update: take_step(descent, update._replace(**RUINOUS)))
    monkeypatch.setattr(Descent, "prepare_step", stop_after_step_4)
    assert folder.train(*SAMPLE_FLAGS) == 130
    assert folder.checkpoint.read_bytes() == sample.read_bytes()


def test_a_sample_does_not_hide_a_divergence(folder):
    flags = "--steps", 3, "--validation", 0, "--lr", 1e38, "--sample", "hi", "--validate-every", 1
    folder.refuses(*flags, saying="the loss is not finite after step 1")


def test_resume_goes_on_at_another_rate(folder, capsys):
    folder.refuses("--resume", saying="needs the checkpoint")
    shutil.copy(HERE / "checkpoint_v1.safetensors", folder.checkpoint)
    folder.refuses(*SAMPLE_FLAGS, "--lr", 1e-5, saying="another --learning-rate; add --resume")
    folder.refuses(*SAMPLE_FLAGS, "--batch-size", 1, "--resume", saying="another --batch-size")
    folder.train(*SAMPLE_FLAGS, "--lr", 1e-5, "--resume")
    assert "going on after step 3," in capsys.readouterr().err
    rates = [record["learning_rate"] for record in records(folder.log)[1:]]
    assert (rates[0], rates[-1]) == pytest.approx((1e-3, 1e-6))


def test_the_last_update_is_tried_before_it_is_saved(folder):
    folder.refuses("--steps", 1, "--validation", 0, "--lr", 1e38, saying="the loss is not finite after step 1")
    assert not folder.output.exists()


def test_checkpoints_go_by_the_clock(folder, monkeypatch, capsys):
    monkeypatch.setattr("qcandle.training.run._SECONDS_BETWEEN_CHECKPOINTS", -1)
    interrupt(monkeypatch, "take_step", after=3)  # from which nothing can be saved
    folder.train("--steps", 4)
    assert "goes on after step 2," in capsys.readouterr().err


def test_each_setting_reaches_the_weights(folder):
    settings = [(), ("--betas", 0.5, 0.5), ("--weight-decay", 1), ("--max-gradient-norm", 1e-4), ("--alpha", 1)]
    settings += [("--seed", 1), ("--warmup", 2), ("--decay-to", 1), ("--raw",)]
    outputs = set()
    for flags in settings:
        folder.train("--steps", 2, "--batch-size", 1, "--targets", "blk.1.ffn_up", *flags)
        outputs.add(folder.output.read_bytes())
    assert len(outputs) == len(settings)


def test_validation_on_another_file(folder, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", [{"text": "hello"}])
    folder.train("--steps", 1, "--validation-data", other)
    trainer = qcandle.Trainer(folder.model, threads=1)
    assert records(folder.log)[0]["validation_loss"] == trainer.loss([[*trainer.tokenizer.encode("hello"), talker.END]])


@pytest.mark.parametrize(
    ("opening", "unit"),
    [('{"Hi," she said}', "windows of plain text"), ("[1]", "windows of plain text"), ('{ "text": "hi" }', "examples")],
)
def test_the_first_line_tells_what_a_file_is(folder, capsys, opening, unit):
    folder.data = folder.data.with_name("data.txt")
    folder.data.write_text(opening + '\n{"text": "more"}\n')
    folder.train("--steps", 1, "--sample-tokens", 0)
    assert f" {unit} (0 more" in capsys.readouterr().err


def test_a_bad_first_line_does_not_make_a_file_plain_text(folder):
    folder.data = folder.data.with_name("data.txt")
    folder.data.write_text('{"prompt": "a", "completion": "b",}\n')
    folder.refuses(saying="line 1: the line is not valid JSON")


def test_overlong_examples_are_counted_and_left_out(folder):
    folder.data = folder.data.with_name("lines.txt")  # JSON Lines, by what it begins with
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in ("a\u2028b", "x" * 11, "y" * 10, "z" * 99)]
    folder.data.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    done = run(*folder.arguments("--length", 10, "--steps", 1, "--quiet"))
    assert done.stderr == f"warning: left out 2 of the 4 examples in {folder.data}, as over 10 tokens: lines 3, 7\n"
    assert records(folder.log)[1]["tokens"] == 5 + 10


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        (b"{", "the line is not valid JSON"),
        (b'{"text": "\xff"}', "the line is not valid JSON in UTF-8"),
        (b"3", "a line must be an object"),
        (b'{"question": "a", "answer": "b"}', 'a line must have just one of .* has "question", "answer"'),
        (b'{"text": "a", "prompt": "a", "completion": "b"}', "a line must have just one of"),
        (b'{"prompt": "a", "completion": 4}', '"completion" must be a string'),
        (b'{"text": " "}', '"text" is empty'),
        (b'{"text": "\\ud800"}', "the text is not valid Unicode"),
        (b'{"messages": [{"from": "human", "value": "a"}]}', 'a message needs a "role"'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "there is nothing to learn"),
        (b'{"prompt": "a", "completion": "b", "tools": "a clock"}', '"tools" must be a list'),
        (
            b'{"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "assistant", "content": "b", '
            b'"weight": 0.5}]}',
            'a message.s "weight" must be 0 or 1',
        ),
    ],
)
def test_a_bad_line_is_named(folder, line, saying):
    folder.data.write_bytes(b'{"text": "fine"}\n\n' + line)
    folder.refuses(saying=f"data.jsonl, line 3: {saying}")
    assert not folder.log.exists()


def test_what_cannot_be_honoured_is_refused(folder, tmp_path):
    for flags, saying in [
        (("--epochs", 1, "--steps", 1), "either --epochs or --steps"),
        (("--full", "--rank", 2), "--rank and --alpha are an adapter's"),
        (("--validation", 0.1, "--validation-data", folder.data), "either --validation or --validation-data"),
        (("--validation", "nan"), "a share from 0 to 1"),
        (("--validation", 1), "would leave none to train on"),
        (("--steps", 3, "--warmup", 4), "there are only 3 steps"),
        (("--length", 701), "the context holds 700"),
        (("--length", 2), "every example in .* is longer than 2 tokens"),
        (("--sample-tokens", 2), "needs a prompt from --sample"),
        (("--sample", "x" * 800), "the context holds 700"),
        (("--output", folder.model), "is an input"),
        (("--log", folder.data), "is an input"),
        (("--log", folder.output), "would be written twice"),
        (("--output", tmp_path), "it is a folder"),
        (("--output", tmp_path / "no" / "x.gguf"), "cannot write"),
    ]:
        folder.refuses(*flags, saying=saying)
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no /dev/fd")
def test_a_stream_is_not_written_over(folder, tmp_path):
    """Such is /dev/stdout, when the shell has sent it to a file."""
    with (tmp_path / "target").open("wb") as file:
        folder.log.symlink_to(f"/dev/fd/{file.fileno()}")
        folder.refuses(saying="it is a stream")
        with pytest.raises(qcandle.QcandleError, match="it is a stream"):
            qcandle.save(folder.log, {})
        with pytest.raises(qcandle.QcandleError, match="it is a stream"):
            app(["batch", str(folder.model), str(folder.data), str(folder.log)], standalone_mode=False)
    assert (folder.log.is_symlink(), (tmp_path / "target").read_bytes()) == (True, b"")


def test_the_data_is_checked_before_the_model_is_looked_for(folder, tmp_path):
    folder.model = tmp_path / "absent.gguf"
    folder.data.write_text(json.dumps(PAIRS))
    fails(*folder.arguments(), saying="it must be JSON Lines")


@pytest.mark.slow
def test_the_readmes_data_teaches_a_real_model(project, smol, tmp_path):
    assert run_python(project / "examples/make_facts.py", tmp_path).returncode == 0
    folder = Folder(tmp_path, smol)
    folder.data = tmp_path / "facts.jsonl"
    folder.train("--validation-data", tmp_path / "held_out.jsonl", "--steps", 20, "--threads", 2)
    log = records(folder.log)
    assert log[-1]["validation_loss"] < log[0]["validation_loss"] / 2
