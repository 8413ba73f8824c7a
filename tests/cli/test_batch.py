import json
import shutil
import subprocess
import time
from pathlib import Path

from support import schemas, talker, tiny
from support.processes import QCANDLE, fails, run

HERE = Path(__file__).parent


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_good_and_bad_lines(talker_path, model, tmp_path):
    messages = [{"role": "user", "content": "a\u2028b"}]
    good = [
        {"id": "x", "prompt": "a\u2028b"},
        {"messages": messages, "max_tokens": 2},
        {"prompt": [1, 2], "max_tokens": 0},
    ]
    bad = [
        b"{",
        b"\xff",
        b"[]",
        b"{}",
        b'{"prompt": 3}',
        b'{"prompt": "x", "top_p": "y"}',
        b'{"messages": [{"role": 1}]}',
        b'{"prompt": [999]}',
    ]
    (tmp_path / "in").write_bytes(
        b"\xef\xbb\xbf" + b"\r\n".join([*(json.dumps(e, ensure_ascii=False).encode() for e in good), b"", *bad])
    )
    assert (
        "3 answered, 8 failed"
        in run("batch", talker_path, tmp_path / "in", tmp_path / "out", "-n", 9, "--seed", 1).stderr
    )
    found = records(tmp_path / "out")
    assert [record["line"] for record in found] == [1, 2, 3, *range(5, 13)]
    assert [record["text"] for record in found[:3]] == [
        model.generate(messages, max_tokens=n, seed=1).text for n in (9, 2, 0)
    ]
    assert found[0]["id"] == "x"
    assert all(record["error"] for record in found[3:])


def test_a_killed_run_goes_on_without_loss_or_repeat(talker_path, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_text("".join(json.dumps({"prompt": f"number {n}"}) + "\n" for n in range(200)))
    with subprocess.Popen([*QCANDLE, "batch", talker_path, source, out, "-n", "60", "-q"]) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.002)
        process.kill()
    before = records(out)
    with out.open("ab") as file:
        file.write(b'{"line": 77, "te')
    assert f"{len(before)} done before" in run("batch", talker_path, source, out, "-n", 60).stderr
    after = records(out)
    assert [record["line"] for record in after] == list(range(1, 201))
    assert all(record in after for record in before)  # unseeded, so an answer made again would differ


def test_another_files_content_is_never_overwritten(talker_path, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "a"}')
    fails("batch", talker_path, tmp_path / "in", tmp_path / "in", saying="is the input")
    assert run("batch", talker_path, tmp_path / "in", tmp_path / "out", "-n", 1).returncode == 0
    (tmp_path / "in").write_text('{"prompt": "b"}')
    fails("batch", talker_path, tmp_path / "in", tmp_path / "out", saying="something other than results")


def test_an_input_that_looks_like_a_torn_record_is_not_destroyed(talker_path, tmp_path):
    content = '{"line": 1, "prompt": "a"}'
    (tmp_path / "in").write_text(content)
    (tmp_path / "link").hardlink_to(tmp_path / "in")
    (tmp_path / "copy").write_text(content)
    for name, saying in (("link", "is the input"), ("copy", "something other than results")):
        fails("batch", talker_path, tmp_path / "in", tmp_path / name, saying=saying)
        assert (tmp_path / name).read_text() == content


def test_other_settings_are_refused_by_name(talker_path, tmp_path):
    moved = shutil.copy(talker_path, tmp_path / "moved.gguf")
    (tmp_path / "in").write_text('{"prompt": "a"}')
    (tmp_path / "template").write_text("a")
    rest = (tmp_path / "in", tmp_path / "out", "--chat-template", tmp_path / "template")
    run("batch", talker_path, *rest, "-n", 1)
    before = (tmp_path / "out").read_bytes()
    assert "1 done before" in run("batch", moved, *rest, "-n", 1, "-t", 1, "--parallel", 2, "--no-speculate").stderr
    fails("batch", moved, *rest, "--seed", 0, "--system", "", saying="another --max-tokens, --seed, --system;")
    tiny.write(moved, *talker.contents(), matrices="Q4_0")
    (tmp_path / "template").write_text("b")
    fails("batch", moved, *rest, "-n", 1, saying="another --chat-template, model;")
    assert (tmp_path / "out").read_bytes() == before
    (tmp_path / "out").write_bytes(before.replace(b'"version": 2', b'"version": 3'))
    fails("batch", talker_path, *rest, saying="upgrade qcandle")


def test_an_output_of_version_1_goes_on(talker_path, tmp_path):
    """The sample was written by qcandle 0.1.0, and cut as a kill would."""
    out = shutil.copy(HERE / "batch_v1_out.jsonl", tmp_path / "out")
    old = out.read_bytes().splitlines()[:2]
    done = run("batch", talker_path, HERE / "batch_v1_in.jsonl", out, "-n", 4)
    assert "1 answered, 0 failed, 2 done before" in done.stderr
    assert "warning: 2 earlier answers" in done.stderr
    assert out.read_bytes().splitlines()[:2] == old
    assert "3 done before" in run("batch", talker_path, HERE / "batch_v1_in.jsonl", out, "-n", 4).stderr


def test_whole_numbers_may_have_a_point(talker_path, model, tmp_path):
    line = {"prompt": [1.0, 2.0], "max_tokens": 3.0, "seed": 5.0, "top_k": 9.0, "repeat_last_n": 8.0}
    (tmp_path / "in").write_text(f"{json.dumps(line)}\n{json.dumps(line | {'max_tokens': 3.5})}")
    run("batch", talker_path, tmp_path / "in", tmp_path / "out")
    good, bad = records(tmp_path / "out")
    assert good["text"] == model.generate([1, 2], max_tokens=3, seed=5, top_k=9).text
    assert "3.5" in bad["error"]


def test_a_deep_line_spoils_only_itself(talker_path, tmp_path):
    deep = json.loads("[" * 600 + "]" * 600)
    lines = [
        {"messages": [{"role": "user", "content": "x", "tool_calls": deep}]},
        {"prompt": "x", "json_schema": schemas.chain(3000)},
        {"prompt": "x"},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert run("batch", talker_path, tmp_path / "in", tmp_path / "out", "-n", 1).returncode == 0
    assert [record.get("error") for record in records(tmp_path / "out")] == [
        "the line is nested more than 100 deep",
        "the JSON Schema has more than 2000 different $refs",
        None,
    ]


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "in").write_text('{"prompt": "x"}')
    fails("batch", "./no-folder/model", tmp_path / "in", tmp_path / "out", saying="cannot open")


def test_a_whole_model_may_be_named_like_a_shard(talker_path, tmp_path):
    merged = shutil.copy(talker_path, tmp_path / "m-00001-of-00002.gguf")
    (tmp_path / "in").write_text('{"prompt": "x"}')
    assert "1 answered" in run("batch", merged, tmp_path / "in", tmp_path / "out", "-n", 1).stderr
