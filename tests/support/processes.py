import os
import subprocess
import sys

QCANDLE = [sys.executable, "-m", "qcandle"]


def run(*arguments, env=None, **options):
    """The command line, as a user meets it. No run may show a traceback."""
    return run_python("-m", "qcandle", *arguments, env=env, **options)


def run_python(*arguments, env=None, **options):
    options = {"input": "", "timeout": 240, "encoding": "utf-8", **options}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, env=os.environ | (env or {}), **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def fails(*arguments, saying, status=1, **options):
    done = run(*arguments, **options)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    last = done.stderr.splitlines()[-1] if status == 1 else done.stderr
    assert saying in last
    assert status != 1 or last.startswith("error: ")
