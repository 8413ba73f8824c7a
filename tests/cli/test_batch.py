import json
import subprocess
import time

from support.processes import QCANDLE, fails, run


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
    fails("batch", talker_path, tmp_path / "in", tmp_path / "in", saying="something other than results")
    assert run("batch", talker_path, tmp_path / "in", tmp_path / "out", "-n", 1).returncode == 0
    (tmp_path / "in").write_text('{"prompt": "b"}')
    fails("batch", talker_path, tmp_path / "in", tmp_path / "out", saying="something other than results")
