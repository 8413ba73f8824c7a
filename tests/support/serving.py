import json
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

from support.processes import QCANDLE

KEY = "sesame"
FOR_EVER = {"prompt": "x", "max_tokens": 800_000, "logit_bias": {"261": -100}}


class Server(NamedTuple):
    process: subprocess.Popen
    port: int

    def ask(self, path, body=None, key=KEY):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}"})
        with connection.getresponse() as response:
            status, content = response.status, response.read()
        connection.close()
        return status, content if content.startswith(b"data:") else json.loads(content)

    def begin(self, body):
        """Send a request, and return the open socket without reading from it."""
        connection, data = socket.create_connection(("127.0.0.1", self.port), timeout=120), json.dumps(body)
        headers = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(data)}"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{data}".encode())
        return connection

    def wait_until_busy_with(self, count):
        deadline = time.monotonic() + 120
        while self.ask("/health")[1]["requests"] != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextmanager
def serving(path, *flags):
    with subprocess.Popen(
        [*QCANDLE, "serve", path, "--port", "0", "--api-key", KEY, *map(str, flags)], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:(\d+)", line)))
            yield Server(process, int(port))
        finally:
            process.kill()
        assert "Traceback" not in (complaints := process.stderr.read()), complaints
