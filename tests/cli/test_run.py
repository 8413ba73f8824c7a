import json
import os
import select
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import talker, tiny
from support.processes import QCANDLE, fails, run

from qcandle.cli.console import harmless

SEEDED = ("-n", 12, "--seed", 4)


@pytest.fixture
def endless(tmp_path):
    """A model that says "a" for ever."""
    metadata, tensors = talker.contents()
    tensors["output.bias"] = np.float32(np.arange(263) == ord("a")) * 100
    return tiny.write(tmp_path / "endless.gguf", metadata | {"llama.context_length": 900_000}, tensors)


def answer(model, text, system=None, **options):
    messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": text}]
    return model.generate(messages, max_tokens=12, seed=4, **options)


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(talker_path, model):
    done = run("run", talker_path, "--prompt", "hi", "--system", "be", "--temperature", 1.5, "--top-k", 9, *SEEDED)
    assert done.stdout.rstrip("\n") == answer(model, "hi", "be", temperature=1.5, top_k=9).text.rstrip("\n")
    assert all(words in done.stderr for words in ("loading", "cut short: -n is 12", "tokens/s"))


def test_json_quiet_stdin_and_a_document(talker_path, model, tmp_path):
    (tmp_path / "é.txt").write_bytes("\ufeffa\r\nbook\r\n".encode())
    for arguments, piped, expected in (
        ((), "from a pipe", answer(model, "from a pipe")),
        (("--file", tmp_path / "é.txt", "-p", "why"), "", answer(model, "a\nbook\n\nwhy")),
        (
            ("--file", "-", "-p", "why", "--template-var", "mood=sad"),
            "x",
            answer(model, "x\n\nwhy", template_variables={"mood": "sad"}),
        ),
        (("--raw", "-p", "hello", "--mmap"), "", model.generate("hello", max_tokens=12, seed=4)),
    ):
        done = run("run", talker_path, *arguments, *SEEDED, "--json", "--quiet", input=piped)
        found = json.loads(done.stdout)
        assert (found["text"], found["finish_reason"], done.stderr) == (expected.text, expected.finish_reason, "")
        assert (found["prompt_tokens"], found["generated_tokens"]) == (
            len(expected.prompt_tokens),
            len(expected.tokens),
        )


def test_a_question_as_arguments_may_be_about_what_is_piped_in(talker_path, model):
    for piped, text in (("", "why so"), ("a book\n", "a book\n\nwhy so")):
        done = run("run", talker_path, "why", "so", "--temp", 1.5, *SEEDED, "--json", input=piped)
        assert json.loads(done.stdout)["text"] == answer(model, text, temperature=1.5).text
    fails("run", talker_path, "why", "-p", "why", status=2, saying="give the question once")


def test_a_grammar_from_a_file_or_in_place(talker_path, tmp_path):
    (tmp_path / "g.gbnf").write_text('root ::= "yes"')
    for grammar in (tmp_path / "g.gbnf", 'start: "yes"'):
        assert run("run", talker_path, "x", "--grammar", grammar).stdout == "yes\n"


def test_overrides_and_a_schema(talker_path, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}!")
    flags = (
        "--chat-template",
        tmp_path / "t.jinja",
        "--set",
        "llama.context_length=40",
        "--json-schema",
        '{"const": [1]}',
    )
    found = json.loads(run("run", talker_path, "-p", "ab", "--json", *flags).stdout)
    assert (found["prompt_tokens"], found["text"]) == (3, "[1]")


def test_each_failure_is_one_line(talker_path, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(talker_path.read_bytes()[:-999])
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    for arguments, saying in (
        ((tmp_path / "[red]missing.gguf",), "[red]missing.gguf: No such file"),
        ((tmp_path / "cut.gguf",), "truncated"),
        ((tmp_path / "page.gguf",), "HTML"),
        ((talker_path, "--set", "general.architecture=mamba"), "'mamba' is not supported"),
        ((talker_path, "--set", "llama.block_count=many"), "UINT32"),
        ((talker_path, "--file", tmp_path / "latin.txt"), "not UTF-8"),
        ((talker_path, "--lora", f"{talker_path}:0.5"), "LoRA"),
        ((talker_path, "--file", "-"), f"but the context holds {talker.CONTEXT_LENGTH}"),
    ):
        fails("run", *arguments, "-p", "x", saying=saying, input="x" * 800)
    fails("run", talker_path, "--temperature", -1, status=2, saying="temperature")


def test_a_console_that_is_not_utf8(talker_path):
    assert (
        run("run", talker_path, "-p", "x", "--json-schema", '{"const": "€"}', env={"PYTHONIOENCODING": "ascii"}).stdout
        == '"\\u20ac"\n'
    )
    assert harmless("a\x1b[2J\n") == "a\\x1b[2J\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("is_interrupted", [True, False])
def test_ctrl_c_and_a_closed_pipe_end_quietly(endless, is_interrupted):
    with subprocess.Popen(
        [*QCANDLE, "run", endless, "-p", "x", "-q"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.read(3) == b"aaa"
        process.send_signal(signal.SIGINT) if is_interrupted else process.stdout.close()
        assert (process.wait(60), process.stderr.read().strip()) == (130 if is_interrupted else 1, b"")


def test_chat_remembers_and_forgets(talker_path, model):
    only_letters = ("--json-schema", '{"type": "string", "pattern": "^[a-z]{5}$"}', "--seed", 4)
    done = run(
        "chat", talker_path, *only_letters, "--system", "be", "-c", 120, input="one\ntwo\n/reset\none\ntwo\nthree\n"
    )
    lines = done.stdout.splitlines()
    history = zip(("system", "user", "assistant", "user"), ("be", "one", lines[0], "two"), strict=True)
    second = model.generate(
        [{"role": role, "content": text} for role, text in history], seed=4, json_schema=json.loads(only_letters[1])
    )
    assert (len(lines), lines[1], lines[2:4]) == (5, second.text, lines[:2])
    assert done.stderr.count("forgetting the oldest 1 of 2 turns") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs a terminal")
def test_ctrl_c_in_a_chat_stops_only_the_answer(endless):
    ours, theirs = os.openpty()

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    with subprocess.Popen([*QCANDLE, "chat", endless], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            for keys in (b"hello\n", b"\x1b[A\n"):  # the second is the first again, from the history
                wait_for(b"> ")
                os.write(ours, keys)
                wait_for(b"aaa")
                process.send_signal(signal.SIGINT)
            wait_for(b"> ")
            os.write(ours, b"/exit\n")
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_tokenize(talker_path):
    assert json.loads(run("tokenize", talker_path, "hello wé", "--json").stdout) == {
        "ids": [258, 111, 259, 195, 169],
        "pieces": ["hell", "o", " w", "\\xc3", "\\xa9"],
    }
    assert run("tokenize", talker_path, "--parse-special", input="<|im_end|>").stdout == "261  '<|im_end|>'\n"


def test_bench_reports_every_figure(talker_path):
    arguments = ("bench", talker_path, "-p", 20, "-n", 3, "--depth", 130, "--rounds", 2, "--threads", 2, "--profile")
    found = json.loads(run(*arguments, "--json").stdout)
    for phase in (found["prompt"], found["generation"]):
        assert 0 < phase["slowest"] <= phase["tokens_per_second"] <= phase["fastest"]
        assert phase["memory_share"] == pytest.approx(phase["gb_s"] / found["memory_ceiling_gb_s"])
        assert {"attention", "gate and up", "python"} <= phase["profile"]["seconds"].keys()
        assert 0 < phase["profile"]["serial_share"] < 1
    assert "on one thread" in run(*arguments).stdout
