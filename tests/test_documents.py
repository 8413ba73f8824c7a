"""The examples, the library's page and the matmul benchmark run as they stand."""

import csv
import io
import re
import shutil
from types import SimpleNamespace

import pytest
from support.processes import run_python
from support.replies import saying

import qcandle
from qcandle.generation.options import Options
from qcandle.models.families import ENCODERS, FAMILIES


def test_the_librarys_page(project, talker_path, tmp_path):
    shutil.copy(talker_path, tmp_path / "model.gguf")
    blocks = re.findall(r"```python\n(.*?)```", (project / "docs/library.md").read_text(encoding="utf-8"), re.DOTALL)
    done = run_python("-c", "\n".join(blocks), cwd=tmp_path, env={"PYTHONIOENCODING": "utf-8"})
    assert (done.returncode, len(blocks) > 5, (tmp_path / "changed.gguf").exists()) == (0, True, True)


def test_the_page_of_replies(project, model):
    (block,) = re.findall(r"```python\n(.*?)```", (project / "docs/replies.md").read_text(encoding="utf-8"), re.DOTALL)
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    names = {"model": SimpleNamespace(generate=lambda messages, **options: saying(model, call, messages, **options))}
    exec(block, names)
    assert [message["role"] for message in names["messages"]] == ["user", "assistant", "tool"]


def test_the_training_page(project, talker_path, tmp_path):
    shutil.copy(talker_path, tmp_path / "model.gguf")
    (block,) = re.findall(r"```python\n(.*?)```", (project / "docs/training.md").read_text(encoding="utf-8"), re.DOTALL)
    first, *_, last = map(float, run_python("-c", block, cwd=tmp_path).stdout.split())
    assert (last < first, (tmp_path / "adapter.gguf").exists()) == (True, True)


def test_every_public_name_is_documented(project):
    page = (project / "docs/reference.md").read_text(encoding="utf-8")
    options = Options.__annotations__
    assert [name for name in (*qcandle.__all__, *options) if not re.search(rf"`{name}\b", page)] == []
    assert all(getattr(qcandle, name).__name__ == name for name in qcandle.__all__)


def test_examples_that_use_a_model(project, talker_path):
    assert run_python(project / "examples/multiple_choice.py", talker_path).stdout.count("\n") == 2
    effects = re.findall(r"head \d: (\S+)", run_python(project / "examples/ablate_head.py", talker_path).stdout)
    assert len(set(effects)) == 6


def test_the_gradient_check(project):
    done = run_python(project / "examples/gradient_check.py")
    assert (done.returncode, done.stdout.count("rejected")) == (0, 2)


def test_the_numba_example_finds_a_word_nearest_to_itself(project, talker_path, tmp_path):
    example = shutil.copy(project / "examples/numba_search.py", tmp_path)  # Numba's cache goes beside it
    assert run_python(example, talker_path, "hell", env={"PYTHONIOENCODING": "utf-8"}).stdout.startswith(
        "1.000 'hell'\n"
    )


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_examples_of_a_quantized_layer(project, library):
    pytest.importorskip(library)
    assert 0 < float(run_python(project / f"examples/{library}_layer.py").stdout.split()[-1]) < 0.03


def test_the_matmul_benchmark_writes_only_tsv(project):
    done = run_python(project / "bench/q4k_matmul.py", "--rows", 64, "--k-dim", 256, "--tokens", 1, 5, "--type", "q5_k")
    rows = list(csv.DictReader(io.StringIO(done.stdout), delimiter="\t"))
    assert list(rows[0])[:6] == ["path", "k_dim", "ns_run", "ns_elt", "rows", "tokens"]
    assert [row["path"] for row in rows] == ["material", "fused", "resident", "numba-material", "numba-fused"] * 2
    assert float(rows[-1]["ns_elt"]) == pytest.approx(int(rows[-1]["ns_run"]) / (64 * 256 * 5), rel=0.01)


def test_the_readme_says_what_each_architecture_was_checked_on(project):
    table = (project / "README.md").read_text(encoding="utf-8").split("## Architectures")[1].split("##")[0]
    assert [name for name in FAMILIES | ENCODERS if f"`{name}`" not in table] == []
