"""Hub models, from a server of our own on loopback, and other executors."""

import concurrent.futures
import hashlib
import http.server
import json
import multiprocessing
import os
import subprocess
import sys
import threading

import pytest

import ggtools
from tests.support import oracles
from tests.support.places import SAMPLES

MINI = SAMPLES / "mini-llama"
REPO, REVISION, TOKEN = "owner/mini-llama", "ab" * 20, "hf_secretsecretsecret"
FILES = {path.name: path.read_bytes() for path in MINI.iterdir()} | {
    "pytorch_model.bin": b"x",
    "onnx/model.onnx": b"x",
}


class Hub(http.server.BaseHTTPRequestHandler):
    """`server.faults` are dealt out to successive range requests for weights."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {
            "Content_Length": len(body) if length is None else length,
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        if path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in FILES.items()]
            return self.reply(
                200, json.dumps({"id": REPO, "sha": REVISION, "siblings": siblings}).encode()
            )
        name = path.removeprefix(f"/{REPO}/resolve/{REVISION}/")  # Only the pinned revision exists.
        if name not in FILES:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if server.gated or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(
                403, X_Error_Code="GatedRepo", X_Error_Message=f"{TOKEN} has no access"
            )
        data = FILES[name]
        if "Range" not in self.headers:
            server.sent.append((name, len(data) * (self.command == "GET")))
            return self.reply(
                200, data, ETag=hashlib.sha1(data).hexdigest(), X_Repo_Commit=REVISION
            )
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body, span = data[first : last + 1], f"bytes {first}-{last}/{len(data)}"
        server.sent.append((name, len(body)))
        fault = server.faults.pop(0) if server.faults else None
        if fault == "drop":
            return self.connection.close()
        if fault in (429, 503):
            return self.reply(fault, Retry_After=0)
        if fault == "no ranges":
            return self.reply(200, data)
        return self.reply(
            206,
            body[:-1] if fault in ("short", "cut") else body,
            len(body) - (fault == "short"),
            Content_Range=span,
        )

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.faults, server.sent, server.gated = [], [], False
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_TOKEN": TOKEN,
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def run(*arguments, **variables):
        script = (
            "from ggtools.formats import hub; hub.FIRST_PAUSE_SECONDS = 0; from "
            "ggtools.cli import main; main()"
        )
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments],
            env=environment | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert TOKEN not in done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    server.run = run
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def expected(tmp_path):
    return ggtools.convert(MINI, tmp_path / "local.gguf", "q4_k").files[0].path.read_bytes()


def test_only_the_needed_files_are_downloaded(hub, out, expected):
    assert hub.run("convert", REPO, out, "--quant", "q4_k").returncode == 0
    assert out.read_bytes() == expected
    assert {name for name, _ in hub.sent} == {path.name for path in MINI.iterdir()}
    hub.gated = True
    assert hub.run("verify", REPO, out, HF_HUB_OFFLINE="1").returncode == 0


def test_streaming_survives_faults_and_stores_no_weights(hub, out, expected, tmp_path):
    hub.faults = ["drop", None, 429, None, None, "short", "cut", None, 503, "drop"]
    assert hub.run("convert", REPO, out, "--quant", "q4_k", "--stream").returncode == 0
    assert not hub.faults
    assert out.read_bytes() == expected
    assert max(path.stat().st_size for path in (tmp_path / "hf").rglob("*")) < 100_000


@pytest.mark.parametrize("command", ["dump", "size", "convert"])
def test_header_commands_read_only_headers(hub, out, command):
    assert hub.run(command, REPO, *[out, "--dry-run"] * (command == "convert")).returncode == 0
    assert sum(size for name, size in hub.sent if name == "model.safetensors") < 5000


@pytest.mark.parametrize(
    ("faults", "words"),
    [([None] * 5 + [429] * 99, "HTTP 429"), (["no ranges"], "HTTP 200"), ([], "gated")],
)
def test_a_lasting_fault_is_one_error(hub, out, faults, words):
    hub.faults, hub.gated = list(faults), not faults
    done = hub.run("convert", REPO, out, "--stream")
    assert (done.returncode, list(out.parent.iterdir())) == (2, [])
    assert words in done.stderr


def test_an_unknown_model_is_named(hub, out):
    assert (
        "owner/absent is not a file, a folder, or a hub model"
        in hub.run("convert", "owner/absent", out).stderr
    )


@pytest.mark.parametrize("case", ["qwen3.5-moe", "gpt-oss", "gemma2"])
def test_any_executor_gives_the_same_bytes(tiny, out, case):
    ggtools.convert(tiny(case), threaded := out.with_name("threaded.gguf"), "q4_k")
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        ggtools.convert(tiny(case), out, "q4_k", executor=pool)
    assert out.read_bytes() == threaded.read_bytes()


def test_dask_gives_the_same_bytes_when_a_worker_is_killed(out, tmp_path):
    distributed, psutil = oracles.library("distributed"), oracles.library("psutil")
    from ggtools.pipeline.cluster import connect

    source = oracles.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    ggtools.convert(source, threaded := tmp_path / "threaded.gguf", "q4_k")
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "local_directory": str(tmp_path),
    }
    with distributed.LocalCluster(**options) as cluster:
        victims = [cluster.workers[0].pid]

        def kill_midway(_, done, total):
            if victims and done > total / 3:
                psutil.Process(victims.pop()).kill()

        with connect(cluster.scheduler_address) as executor:
            ggtools.convert(source, out, "q4_k", executor=executor, progress=kill_midway)
        assert not victims
        assert out.read_bytes() == threaded.read_bytes()
        command = [
            sys.executable,
            "-m",
            "ggtools",
            "convert",
            MINI,
            out,
            "--force",
            "--verify",
            "--scheduler",
            cluster.scheduler_address,
        ]
        subprocess.run(command, check=True, capture_output=True)
