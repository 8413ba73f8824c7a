"""A local Ray cluster with two workers, one of which dies."""

import json
import os
import subprocess
import sys

import pytest

from qcandle.storage import cache_folder

JOB = """
import json, os, pathlib, signal, sys
import ray
from qcandle.ray_data import Generate

path, notes = sys.argv[1], pathlib.Path(sys.argv[2])

class Mortal(Generate):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        (notes / f"load-{os.getpid()}").write_text(str(self._model._runner.threads))

    def __call__(self, batch):
        if "number 20" in batch["prompt"] and not (notes / "killed").exists():
            (notes / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(batch)

ray.init(num_cpus=3, include_dashboard=False, object_store_memory=200_000_000)
prompts = ["x" * 800, *(f"number {n}" for n in range(40))]
rows = ray.data.from_items([{"prompt": prompt} for prompt in prompts], override_num_blocks=8)
options = {"model": path, "max_tokens": 8, "seed": 1}
pool = ray.data.ActorPoolStrategy(size=2)
answers = rows.map_batches(Mortal, fn_constructor_kwargs=options, compute=pool, num_cpus=1, batch_size=5)
(notes / "rows").write_text(json.dumps(answers.take_all()))
"""


@pytest.mark.slow
def test_every_row_is_answered_once_although_a_worker_is_killed(talker_path, model, tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # with the two variables, this keeps Ray on loopback
    env = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "QCANDLE_CACHE_DIR": str(cache_folder()),
    }
    done = subprocess.run(
        [sys.executable, "-c", JOB, talker_path, tmp_path],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    rows = sorted(json.loads((tmp_path / "rows").read_text()), key=lambda row: (len(row["prompt"]), row["prompt"]))
    assert [row["text"] for row in rows[:-1]] == [
        model.generate(f"number {n}", max_tokens=8, seed=1).text for n in range(40)
    ]
    assert "800 tokens" in rows[-1]["error"]
    loads = [path.read_text() for path in tmp_path.glob("load-*")]
    assert (tmp_path / "killed").exists()
    assert loads in (["1"] * 2, ["1"] * 3)  # the third replaces the dead one, unless the work ends first
