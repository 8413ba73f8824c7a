"""Hub names, against a mock hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import numpy as np
import pytest
from support.adapters import write_adapter, write_peft
from support.checkpoints import write_checkpoint, write_modules
from support.processes import fails, run, run_python

import qcandle
from qcandle.convert.choosing import choose
from qcandle.convert.hub import HubName

COMMIT = "a" * 40


class MockHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = urlparse(self.path).path.removeprefix("/api/models").split("/")
        folder = self.server.root / "/".join(parts[1:3])
        if not folder.is_dir():
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if parts[4:5] not in ([], ["main"], ["v2"], [self.server.commit]):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if self.path.startswith("/api/"):
            files = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.*")]
            return self.reply(
                200, json.dumps({"id": "/".join(parts[1:3]), "sha": self.server.commit, "siblings": files}).encode(), {}
            )
        content = folder.joinpath(*parts[5:]).read_bytes()
        return self.reply(
            200, content, {"X-Repo-Commit": self.server.commit, "ETag": hashlib.sha256(content).hexdigest()}
        )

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
    server.commit = COMMIT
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


@pytest.mark.parametrize(
    "name",
    [
        "me/quants:q4_k_m",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("me/quants:Q8_0", "me/quants@v2:a.Q5_0.gguf")),
        "me/published",
    ],
)
def test_a_name_is_fetched_once(hub, name):
    command = ("run", name, "-p", "hi", "-n", 5, "--seed", 1)
    first = run(*command, env=hub.env)
    assert (first.returncode, "downloading" in first.stderr) == (0, True), first.stderr
    assert not any("b.Q5_0" in request for request in hub.requests)
    hub.requests.clear()
    assert run(*command, env=hub.env).stdout == first.stdout
    assert hub.requests == []


def test_the_pooling_is_fetched_too(hub):
    write_modules(hub.root / "me/published", ("Pooling", {"pooling_mode": "lasttoken"}))
    shown = run("inspect", "me/published", "--json", env=hub.env)
    assert json.loads(shown.stdout)["metadata"]["llama.pooling_type"] == 3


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


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        ("q-7b-q4_k_m.gguf q-7b-q4_k_m-00001-of-00002.gguf q-7b-q4_k_m-00002-of-00002.gguf q-7b-q8_0.gguf", None, 0),
        ("G-Q8_0/G-Q8_0-00001-of-00002.gguf G-Q8_0/G-Q8_0-00002-of-00002.gguf G-Q8_0.gguf", "Q8_0", 2),
        ("dflash-G-Q8_0.gguf MTP/mtp-G-Q8_0.gguf G-mtp-Q8_0.gguf mmproj-G-Q8_0.gguf G-Q8_0.gguf", "Q8_0", 4),
        ("mtp-G-Q4_K_M.gguf G-BF16.gguf G-Q4_0.gguf G-Q8_0.gguf", None, 3),
        ("G-MTP-Q4_K_M.gguf G-MTP-Q8_0.gguf", None, 0),
        ("g-mtp-q4_k_m.gguf g-mtp-q8_0.gguf", None, 0),
    ],
)
def test_one_model_among_a_repositorys_files(files, tag, chosen):
    assert choose([".gitattributes", "README.md", *files.split()], tag, "") == [files.split()[chosen]]


def download_elsewhere(hub, repository, *files):
    """As another program would."""
    script = f"import huggingface_hub\nfor file in {files}: huggingface_hub.hf_hub_download({repository!r}, file)"
    assert run_python("-c", script, env=hub.env).returncode == 0
    hub.requests.clear()


def test_shards_that_only_the_index_names_are_fetched(hub):
    folder = hub.root / "me/published"
    (folder / "model.safetensors").rename(folder / "weights-1.safetensors")
    (folder / "consolidated.safetensors").write_bytes(b"the same weights again")
    index = {"weight_map": {"lm_head.weight": "weights-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "output.weight" in run("inspect", "me/published", env=hub.env).stdout
    assert not any("consolidated" in request for request in hub.requests)


def test_a_checkpoint_that_another_program_began_is_completed(hub):
    download_elsewhere(hub, "me/published", "config.json", "tokenizer.json", "model.safetensors")
    assert "<|im_start|>" in run("tokenize", "me/published", "hi", "--chat", env=hub.env).stdout


def test_what_another_program_fetched_does_not_decide_a_tag(hub):
    for name in ("m-Compact.gguf", "m-I-Compact.gguf"):
        (hub.root / "me/quants" / name).write_bytes((hub.root / "me/quants/a.Q5_0.gguf").read_bytes())
    download_elsewhere(hub, "me/quants", "m-I-Compact.gguf", "m-Q4_K_M.gguf")
    assert run("inspect", "me/quants:m-I-Compact.gguf", env=hub.env).returncode == 0
    assert hub.requests == []
    fails("inspect", "me/quants:COMPACT", env=hub.env, saying="m-Compact.gguf, m-I-Compact.gguf")

    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    fails("inspect", "me/quants:COMPACT", env=offline, saying="cannot be fetched")
    done = run("inspect", "me/quants", env=offline)
    assert (done.returncode, "m-Q4_K_M.gguf" in done.stderr) == (0, True)


def test_a_cached_name_does_not_import_the_hubs_client(hub):
    script = "import sys, qcandle; qcandle.load('me/quants'); print('huggingface_hub.file_download' in sys.modules)"
    assert [run_python("-c", script, env=hub.env).stdout for _ in range(2)] == ["True\n", "False\n"]


@pytest.mark.slow
def test_an_adapter_is_fetched_once(hub, talker_path, tmp_path):
    shapes = {"model.layers.0.mlp.up_proj": (128, 96)}
    write_peft(hub.root / "me/lora", shapes, rank=2)
    write_peft(hub.root / "me/lora/checkpoint-5", shapes, rank=3)
    (hub.root / "me/lora/checkpoint-5/optimizer.pt").write_text("large")
    (hub.root / "me/gguf").mkdir()
    write_adapter(hub.root / "me/gguf/lora-F16.gguf", {"blk.0.ffn_up.weight": np.ones((128, 96))}, 4, "llama")
    env = {key: value for key, value in hub.env.items() if key != "QCANDLE_CACHE_DIR"}  # the usual one has kernels

    def merge(*adapters):
        flags = [part for adapter in adapters for part in ("--lora", adapter)]
        assert run("dequantize", talker_path, tmp_path / "m.gguf", *flags, env=env).returncode == 0
        return (tmp_path / "m.gguf").read_bytes()

    names = ("me/lora", "me/lora:checkpoint-5:0.5", "me/gguf")
    expected = merge(hub.root / "me/lora", f"{hub.root}/me/lora/checkpoint-5:0.5", hub.root / "me/gguf")
    assert merge(*names) == expected
    assert not any("optimizer" in request for request in hub.requests)
    hub.requests.clear()
    assert (merge(*names), hub.requests) == (expected, [])
    fails("run", "me/lora", "-p", "hi", env=env, saying="give it as --lora")
    fails("run", talker_path, "--lora", "me/published", "-p", "hi", env=env, saying="a whole model")
    assert not any("/resolve/" in request for request in hub.requests)


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("hf.co/me/quants", "me/quants"),
        ("hf.co/me/quants:Q8_0", "me/quants:Q8_0"),
        ("hf.co/me/quants:latest", "me/quants"),
        ("https://huggingface.co/me/quants/", "me/quants"),
        ("https://huggingface.co/me/quants/tree/main", "me/quants"),
        ("https://huggingface.co/me/quants/tree/v2/Q8_0", "me/quants@v2:Q8_0"),
        ("https://huggingface.co/me/quants/blob/main/README.md#use", "me/quants"),
        ("https://huggingface.co/me/quants/blob/refs%2Fpr%2F1/big/a%20b.gguf", "me/quants@refs/pr/1:big/a b.gguf"),
        ("https://huggingface.co/me/quants/resolve/main/m.gguf?download=true", "me/quants:m.gguf"),
        ("https://huggingface.co/me/quants?show_file_info=m.gguf", "me/quants:m.gguf"),
        ("hf://me/quants/m.gguf", "me/quants:m.gguf"),
        ("https://example.com/me/quants", "None"),
    ],
)
def test_a_pasted_address_is_a_name(address, name):
    assert str(HubName.parse(address)) == name


@pytest.mark.parametrize(
    ("name", "saying"),
    [
        ("gpt2", "try openai-community/gpt2$"),
        ("qwen3:0.6b", "try Qwen/Qwen3-0.6B-GGUF$"),
        ("llama3.2:1b", "owner/name.*search=llama3.2\\+1b$"),
        ("https://example.com/m.gguf", "download the file"),
        ("model.gguf", "No such file or directory$"),
    ],
)
def test_another_programs_name_gets_a_hint(name, saying):
    with pytest.raises(FileNotFoundError, match=saying):
        qcandle.load(name)


def test_pull_list_and_rm(hub, tmp_path):
    def listed():
        return {entry["name"]: entry["bytes"] for entry in json.loads(command("list", "--json").stdout)["models"]}

    def command(*arguments):
        done = run(*arguments, env=hub.env)
        assert done.returncode == 0, done.stderr
        return done

    assert listed() == {}
    write_checkpoint(mine := tmp_path / "mine")
    names = ["me/published", "me/published:F16", "me/quants:a.Q5_0.gguf", "me/quants:Q4_K_M", "me/quants:Q8_0"]
    command("pull", *(f"hf.co/{name}" for name in names), mine)
    sizes = listed()
    assert list(sizes) == [str(mine.resolve()), *names]
    assert sizes["me/quants:Q8_0"] == sum(path.stat().st_size for path in (hub.root / "me/quants/big").iterdir())
    assert "me/quants:Q4_K_M" in command("list").stdout

    fails("rm", "me/published", "me/quants", env=hub.env, saying="name one of me/quants:a.Q5_0.gguf, me/quants:Q4_K_M")
    command("rm", "me/published", "me/quants:m-Q4_K_M.gguf", "me/quants:q8_0", mine)
    assert (list(listed()), (mine / "model.safetensors").exists()) == (["me/quants:a.Q5_0.gguf"], True)
    hub.requests.clear()
    command("inspect", "me/quants:a.Q5_0.gguf")  # which had the same blob as one that went
    assert hub.requests == []
    command("rm", "me/quants")
    assert [*(tmp_path / "home/hub").glob("models--*"), *(tmp_path / "cache/converted").iterdir()] == []
    command("inspect", "me/quants:Q4_K_M")


def test_a_pull_follows_the_repository_and_loses_nothing(hub, tmp_path):
    run("pull", "me/quants:Q4_K_M", "me/quants:a.Q5_0.gguf", env=hub.env)
    hub.commit = "c" * 40
    run("pull", "me/quants:Q4_K_M", env=hub.env)
    assert "me/quants@aaaaaaaaaaaa:Q4_K_M" in run("list", env=hub.env).stdout
    assert run("inspect", "me/quants:a.Q5_0.gguf", env=hub.env | {"HF_HUB_OFFLINE": "1"}).returncode == 0

    (mine := tmp_path / "mine.gguf").write_text("mine")
    (link,) = (tmp_path / "home/hub").glob(f"*/snapshots/{hub.commit}/m-Q4_K_M.gguf")
    link.unlink()
    link.symlink_to(mine)
    assert "0 B freed" in run("rm", "me/quants:Q4_K_M", env=hub.env).stdout
    assert (link.exists(), mine.exists()) == (False, True)


def test_rm_frees_a_blob_in_the_store_that_repositories_share(hub, tmp_path):
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs", reason="older versions have no such store")
    run("pull", "me/quants:Q4_K_M", env=hub.env)
    cache = tmp_path / "home/hub"
    (blob,) = cache.glob("models--*/blobs/*")
    size = blob.stat().st_size
    store.publish_blob_to_shared_store(blob_path=str(blob), xet_hash="b" * 64, cache_dir=str(cache), expected_size=size)
    assert blob.is_symlink()
    run("rm", "me/quants:Q4_K_M", env=hub.env)
    assert sum(path.lstat().st_size for path in cache.rglob("*") if path.is_file()) < size / 10
