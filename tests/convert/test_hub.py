"""Hub names, against a mock hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
from support.checkpoints import write_checkpoint
from support.processes import fails, run

import qcandle
from qcandle.convert.hub import choose

COMMIT = "a" * 40


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = urlparse(self.path).path.removeprefix("/api/models").split("/")
        folder = self.server.root / "/".join(parts[1:3])
        if not folder.is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if parts[4:5] not in ([], ["main"], ["v2"], [COMMIT]):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if self.path.startswith("/api/"):
            files = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")]
            return self.reply(
                200, json.dumps({"id": "/".join(parts[1:3]), "sha": COMMIT, "siblings": files}).encode(), {}
            )
        content = folder.joinpath(*parts[5:]).read_bytes()
        return self.reply(200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, talker_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHub)
    server.root, server.requests = tmp_path / "hub", []
    (server.root / "me/quants/big").mkdir(parents=True)
    for name in ("m-Q4_K_M.gguf", "a.Q5_0.gguf", "b.Q5_0.gguf"):
        (server.root / "me/quants" / name).write_bytes(talker_path.read_bytes())
    file = qcandle.open(talker_path)
    qcandle.save(server.root / "me/quants/big/m-Q8_0.gguf", file.tensors, file.metadata, max_shard_bytes=150_000)
    write_checkpoint(server.root / "me/published")
    server.env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_OFFLINE": "0",
    }
    server.env |= {
        "HF_HUB_CACHE": str(tmp_path / "home/hub"),
        "NO_PROXY": "127.0.0.1",
        "QCANDLE_CACHE_DIR": str(tmp_path / "cache"),
        "HF_TOKEN": "",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["me/quants:q4_k_m", "me/quants:Q8_0", "me/quants@v2:a.Q5_0.gguf", "me/published"])
def test_a_name_is_fetched_once(hub, name):
    command = ("run", name, "-p", "hi", "-n", 5, "--seed", 1)
    first = run(*command, env=hub.env)
    assert (first.returncode, "downloading" in first.stderr) == (0, True), first.stderr
    assert not any("b.Q5_0" in request for request in hub.requests)
    hub.requests.clear()
    assert run(*command, env=hub.env).stdout == first.stdout
    assert hub.requests == []


def test_what_cannot_be_fetched_is_explained(hub):
    assert run("tokenize", "me/quants:a.Q5_0.gguf", "x", env=hub.env).returncode == 0
    fails("inspect", "me/quants:Q5_0", env=hub.env, saying="a.Q5_0.gguf, b.Q5_0.gguf")
    fails("inspect", "me/quants:Q2_K", env=hub.env, saying="m-Q4_K_M.gguf")
    fails("inspect", "me/published:Q4KM", env=hub.env, saying="no recipe")
    fails("inspect", "me/nothing", env=hub.env, saying="no repository")
    fails("inspect", "me/published@v9", env=hub.env, saying="no revision 'v9'")
    fails("inspect", "me/published", env=hub.env | {"HF_HUB_OFFLINE": "1"}, saying="cannot be fetched")


@pytest.mark.parametrize("name", ["models/typo.gguf", "./me/quants", "me/quants/deeper", "typo", "hub/typo"])
def test_a_local_path_is_never_looked_up(hub, name, tmp_path):
    fails("run", name, "-p", "x", env=hub.env, cwd=tmp_path, saying="No such file")
    assert hub.requests == []


def test_tags_match_whole_words():
    files = [
        "m-IQ4_XS.gguf",
        "m-Q4_K_M.gguf",
        "m-Q6_K.gguf",
        "m-Q6_K_L.gguf",
        "m-BF16.gguf",
        "m.f16.gguf",
        "mmproj-f16.gguf",
    ]
    assert [choose(files, tag, "")[0] for tag in ("Q6_K", "F16", "Q4_K", None)] == [
        "m-Q6_K.gguf",
        "m.f16.gguf",
        *["m-Q4_K_M.gguf"] * 2,
    ]
