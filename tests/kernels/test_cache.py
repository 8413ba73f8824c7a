"""An edit to whatever defines a kernel must change what runs."""

import shutil

from support.processes import run_python

OWN_KERNEL = """
import numpy as np
from qcandle.kernels.kernel import kernel
from settings import VALUE

@kernel
def put(_, /, out):
    out[0] = VALUE

out = np.zeros(1, np.int64)
task = put(out)
task.function(1)(0)
print(out[0])
"""

OWN_FORMAT = """
import numpy as np, qcandle
from qcandle.quant import formats
from settings import VALUE

class Q8_0(formats.Q8_0):
    def scale(self, b, group):
        return b.read("d") * float(VALUE)

data = np.uint8([0, 60, *[1] * 32])
assert qcandle.QTensor(data, "Q8_0", (32,)).dequantize()[0] == 1
formats.BY_NAME["Q8_0"] = Q8_0()
print(int(qcandle.QTensor(data, "Q8_0", (32,)).dequantize()[0]))
"""

BUILT_IN = (
    "import numpy as np, qcandle; print(qcandle.QTensor(np.uint8([0, 60, *[9] * 16]), 'Q4_0', (32,)).dequantize()[0])"
)


def printed(script, folder):
    env = {"QCANDLE_CACHE_DIR": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    return run_python("-c", script, cwd=folder, env=env).stdout.strip()


def machine_code(folder):
    return {path: path.stat().st_mtime_ns for path in (folder / "cache/kernels/code").iterdir()}


def test_a_kernel_or_a_format_from_elsewhere_follows_its_source(tmp_path):
    for value in ("3", "5"):
        (tmp_path / "settings.py").write_text(f"VALUE = {value}")
        assert [printed(OWN_KERNEL, tmp_path), printed(OWN_FORMAT, tmp_path)] == [value, value]
    compiled = machine_code(tmp_path)
    assert [printed(OWN_KERNEL, tmp_path), printed(OWN_FORMAT, tmp_path)] == ["5", "5"]
    assert machine_code(tmp_path) == compiled


def test_an_edit_to_qcandle_compiles_only_what_it_changes(project, tmp_path):
    shutil.copytree(project / "qcandle", tmp_path / "qcandle", ignore=shutil.ignore_patterns("__pycache__"))
    assert printed(BUILT_IN, tmp_path) == "1.0"
    compiled = machine_code(tmp_path)
    with (tmp_path / "qcandle/tensor/__init__.py").open("a") as file:
        file.write("from qcandle.quant.formats import Q4_0\nQ4_0.zero = 4\n")
    assert printed(BUILT_IN, tmp_path) == "5.0"
    assert len(machine_code(tmp_path).items() - compiled.items()) == 1
