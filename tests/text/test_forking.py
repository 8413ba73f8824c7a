import os

import pytest
from support.processes import run_python

# The fork comes while a thread is in the middle of importing the library that its first `encode` needs.
SCRIPT = """
import os, signal, sys, threading, time
import qcandle
from support import talker

keys, library = sys.argv[1:]
tokenizer = qcandle.Tokenizer(getattr(talker, keys)())
importing = threading.Event()

def pause(event, arguments):
    if event == "import" and arguments[0].startswith(library + ".") and not importing.is_set():
        importing.set()
        time.sleep(0.2)

for name in [name for name in sys.modules if name.startswith(library)]:
    del sys.modules[name]
sys.addaudithook(pause)
threading.Thread(target=tokenizer.encode, args=["hello"]).start()
assert importing.wait(60)
if os.fork() == 0:
    signal.alarm(20)
    print(tokenizer.encode("hell", add_special=False), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("keys", "library", "ids"),
    [("byte_pair_keys", "tokenizers", [258]), ("sentence_piece_keys", "sentencepiece", [267])],
)
def test_a_fork_during_another_threads_first_encode(project, keys, library, ids):
    assert run_python("-c", SCRIPT, keys, library, cwd=project / "tests").stdout == f"{ids}\n"
