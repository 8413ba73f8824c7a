import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import formats, talker, templates, tiny
from support.processes import QCANDLE, fails, run

LETTERS = ("--regex", "[a-z]{8}", "--seed", "4")
needs_terminal = pytest.mark.skipif(sys.platform == "win32", reason="needs a terminal")


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor

    def until(self, text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([self._descriptor], [], [], 120)[0], seen
            seen += os.read(self._descriptor, 4096)
        return seen.decode()

    def type(self, keys, then="> "):
        os.write(self._descriptor, keys.encode())
        return self.until(then)


@contextmanager
def on_terminal(*arguments, **env):
    ours, theirs = os.openpty()
    command = [*QCANDLE, *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | env
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield Terminal(ours)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def saved(path):
    return [(message["role"], message["content"]) for message in json.loads(path.read_text("utf-8"))["messages"]]


def test_the_commands(talker_path, tmp_path):
    lines = [
        *("/help", "/system Be brief.", "/system", "one", "/retry", "/frobnicate now", "/etc/hosts?", "//help"),
        *(f"/save {tmp_path / 'a.json'}", "/clear", f"/save {tmp_path / 'b.json'}", "/bye", "never"),
    ]
    done = run("chat", talker_path, *LETTERS, input="\n".join(lines))
    *_, system, first, again, path, slash = done.stdout.splitlines()
    assert ("/retry" in done.stdout, system, first != again) == (True, "Be brief.", True)
    assert "/frobnicate is no command" in done.stderr
    assert [text for _, text in saved(tmp_path / "a.json")] == [
        system,
        "one",
        again,
        "/etc/hosts?",
        path,
        "/help",
        slash,
    ]
    assert saved(tmp_path / "b.json") == [("system", "Be brief.")]


def test_a_stored_conversation_goes_on(talker_path, model):
    sample = Path(__file__).with_name("chat_v1.json")
    messages = [*json.loads(sample.read_text("utf-8"))["messages"], {"role": "user", "content": "Sure?"}]
    done = run("chat", talker_path, *LETTERS, input=f"/load {sample}\nSure?")
    assert done.stdout == model.generate(messages, regex="[a-z]{8}", seed=4).text + "\n"


def test_a_file_that_is_no_conversation_is_neither_loaded_nor_replaced(talker_path, tmp_path):
    notes = tmp_path / "notes"
    for content, command, saying in (
        ('{"model": "m", "messages": []}', "/save", "is not replaced"),
        ('{"version": 2}', "/load", "has version 2"),
        ('{"messages": [1]}', "/load", 'needs a "role"'),
    ):
        notes.write_text(content)
        fails("chat", talker_path, "-q", input=f"{command} {notes}", saying=saying)
        assert notes.read_text() == content


@needs_terminal
@pytest.mark.parametrize("paste", ["{}\n", "\x1b[200~{}\x1b[201~\n", '"""{}"""\n'])
def test_a_paste_is_one_turn(talker_path, tmp_path, paste):
    with on_terminal("run", talker_path, "--regex", "Answer") as terminal:
        terminal.until("> ")
        terminal.type(paste.format("one\n  two\nthree") + f"/save {tmp_path / 'a.json'}\n", then="saved")
    assert saved(tmp_path / "a.json") == [("user", "one\n  two\nthree"), ("assistant", "Answer")]


@needs_terminal
def test_a_thought_is_dimmed_on_a_terminal_and_marked_in_a_pipe(tmp_path):
    contents = talker.contents(vocabulary=templates.vocabulary(formats.TAGS))
    flags = (tiny.write(tmp_path / "m.gguf", *contents, matrices="Q8_0"), "--regex", "Answer", "--seed", 1)
    flags += ("--reasoning-budget", 3)
    with on_terminal("chat", *flags) as terminal:
        terminal.until("> ")
        assert "\x1b[22m\r\n\r\nA" in terminal.type("hi\n", then="Answer")
    found = json.loads(run("run", *flags, "hi", "--json").stdout)
    assert (found["content"], bool(found["reasoning"])) == ("Answer", True)
    assert run("run", *flags, "hi").stdout.endswith("</think>\n\nAnswer\n")
    assert run("run", *flags, "hi", "--reasoning-format", "auto").stdout == "Answer\n"


@needs_terminal
@pytest.mark.parametrize("variant", ["llama", pytest.param("qwen35moe", marks=pytest.mark.slow)])
def test_nothing_compiles_after_the_prompt_appears(tmp_path, variant):
    path = tiny.write(tmp_path / "m.gguf", *talker.contents(variant), matrices="Q8_0")
    flags = ("--regex", "(ab){20}!", "--top-k", 0, "--draft", path)
    with on_terminal("chat", path, *flags, QCANDLE_CACHE_DIR=str(tmp_path / "cache")) as terminal:
        terminal.until("> ")
        before = set((tmp_path / "cache").rglob("*"))
        for text in ("a", "/retry", "b" * 200):
            terminal.type(f"{text}\n", then="!\r\n")
        assert set((tmp_path / "cache").rglob("*")) == before != set()


def test_turns_that_no_longer_fit_are_still_saved(talker_path, tmp_path):
    done = run("chat", talker_path, *LETTERS, "-c", 60, input=f"one\ntwo\nthree\n/save {tmp_path / 'a.json'}")
    assert ("forgetting" in done.stderr, len(saved(tmp_path / "a.json"))) == (True, 6)
