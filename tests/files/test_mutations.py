import sys

import pytest
from support.processes import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")
@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_mutated_file_opens_or_is_refused(project, count):
    done = run_python(
        "-m", "support.fuzz", count, cwd=project / "tests", timeout=1800, env={"OPENBLAS_NUM_THREADS": "1"}
    )
    opened, refused = map(int, done.stdout.split())
    assert opened + refused == count
    assert min(opened, refused) > count / 10
