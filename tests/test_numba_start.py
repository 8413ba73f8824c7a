"""The Numba device in a fresh process: short enough to run under Wine and at the lowest versions too."""

import numpy as np
from support.processes import run_python

FEED = "import qcandle, sys; print(*qcandle.load(sys.argv[1], device=sys.argv[2], threads=2).context().feed([1, 2, 3]))"


def test_a_second_process_works_with_what_the_first_left(talker_path, model):
    expected = model.context().feed([1, 2, 3])
    for _ in range(2):
        done = run_python("-c", FEED, talker_path, "numba")
        assert done.returncode == 0, done.stderr
        np.testing.assert_allclose(np.float32(done.stdout.split()), expected, atol=0.1)
