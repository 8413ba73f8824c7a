"""Open mutated files under caps on memory and time: `python -m support.fuzz COUNT`, in tests/."""

import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import qcandle
from support import raw_files

EDGES = [0, 1, 2, 3, 8, 9, 12, 31, 32, 255, 256, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1]


def mutated(original, choose):
    data = bytearray(original)
    for _ in range(choose.choice([1, 1, 2, 5])):
        at = choose.randrange(min(len(data), choose.choice([48, len(data), len(data)])) or 1)
        width = choose.choice([1, 4, 8])
        data[at : at + choose.choice([width] * 8 + [0, len(data)])] = choose.choice(
            [choose.randbytes(width), (choose.choice(EDGES) % 256**width).to_bytes(width, "little")]
        )
    return data


def main(count):
    keys = [*raw_files.KEYS, ("general.alignment", raw_files.U32, 32), ("split.count", raw_files.U32, 1)]
    originals = [raw_files.gguf_bytes(keys, raw_files.TENSORS, version) for version in (1, 2, 3)]
    originals += [raw_files.ggml_bytes(magic, version, width=12) for magic, version in (("ggml", 0), ("ggjt", 3))]
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    outcomes, choose = Counter(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(count):
            path = Path(folder, str(index))
            path.write_bytes(mutated(choose.choice(originals), choose))
            signal.alarm(20)
            try:
                for tensor in qcandle.open(path).tensors.values():
                    assert tensor.dequantize(threads=1).shape == tensor.shape
                outcomes["opened"] += 1
            except qcandle.QcandleError:
                outcomes["refused"] += 1
            path.unlink()
    print(outcomes["opened"], outcomes["refused"])


if __name__ == "__main__":
    main(int(sys.argv[1]))
