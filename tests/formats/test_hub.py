"""Hub models, from servers of our own on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time

import pytest

import ggtools
from tests.support.places import MINI

REPO, TOKEN = "owner/mini-llama", "hf_secretsecretsecret"
MAIN, OTHER = "ab" * 20, "cd" * 20
WEIGHTS = "model.safetensors"
FILES = {path.name: path.read_bytes() for path in MINI.iterdir()} | {
    "pytorch_model.bin": b"x",
    "onnx/model.onnx": b"x",
}
REVISIONS = {MAIN: FILES, OTHER: FILES | {WEIGHTS: FILES[WEIGHTS][:-64] + bytes(64)}}
COMMAND = (
    "from ggtools.formats import hub_requests; hub_requests.FIRST_PAUSE_SECONDS = 0;"
    "from ggtools.cli import main; main()"
)


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        headers["Content_Length"] = len(body) if length is None else length
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, revision, name):
        """`hub.faults` are dealt out to successive range requests."""
        hub, data = self.server.hub, REVISIONS[revision][name]
        if "Range" not in self.headers:
            hub.sent.append((name, len(data) * (self.command == "GET")))
            tag = hashlib.sha1(data).hexdigest()
            return self.reply(200, data, ETag=tag, X_Repo_Commit=revision)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body, span = data[first : last + 1], f"bytes {first}-{last}/{len(data)}"
        hub.sent.append((name, len(body)))
        fault = hub.faults.pop(0) if hub.faults else None
        if fault == "drop":
            return self.connection.close()
        if fault in (429, 503):
            return self.reply(fault, Retry_After=0)
        if fault == "no ranges":
            return self.reply(200, data)
        if fault == "expire":
            hub.signature += 1
        length = len(body) - (fault == "short")
        body = body[:-1] if fault in ("short", "cut") else body
        return self.reply(206, body, length, Content_Range=span)


class FileServer(Handler):
    """Serves weights to whoever has the current signature."""

    def do_GET(self):
        hub = self.server.hub
        hub.leaked |= TOKEN in str(self.headers)
        revision, _, signature = self.path[1:].partition("?signature=")
        if int(signature) != hub.signature:
            return self.reply(403)
        return self.send_file(revision, WEIGHTS)


class Resolver(Handler):
    """`hub.outages` maps a part of a request's line to the statuses that it gets first."""

    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        for words, statuses in hub.outages.items():
            if words in f"{path} {self.command}" and statuses:
                return self.reply(statuses.pop(0))
        if path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in FILES.items()]
            info = {"id": REPO, "sha": hub.branches["main"], "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        revision, _, name = path.removeprefix(f"/{REPO}/resolve/").partition("/")
        revision = hub.branches.get(revision, revision)
        if name not in REVISIONS.get(revision, ()):
            return self.reply(404, X_Error_Code="RepoNotFound")
        if hub.gated or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(403, X_Error_Code="GatedRepo", X_Error_Message=f"{TOKEN} is refused")
        if name == WEIGHTS and hub.redirects:
            return self.redirect(revision)
        return self.send_file(revision, name)

    def redirect(self, revision):
        hub, data = self.server.hub, REVISIONS[revision][WEIGHTS]
        hub.resolved.append(time.monotonic())
        if (left := hub.resolved[0] + hub.limited_for - time.monotonic()) > 0:
            return self.reply(429, RateLimit=f'"resolvers";r=0;t={int(left)}')
        return self.reply(
            302,
            Location=f"{hub.files.url}/{revision}?signature={hub.signature}",
            X_Linked_Etag=hashlib.sha256(data).hexdigest(),
            X_Linked_Size=len(data),
            X_Repo_Commit=revision,
        )


class Hub:
    def __init__(self, home):
        self.branches = {"main": MAIN, "other": OTHER}
        self.faults, self.outages = [], {}
        self.sent, self.resolved = [], []
        self.gated = self.leaked = False
        self.redirects = True
        self.signature = self.limited_for = 0
        self.resolver, self.files = self.serve(Resolver), self.serve(FileServer)
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("HF_") and "proxy" not in name.lower()
        } | {
            "HF_ENDPOINT": self.resolver.url,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def serve(self, handler):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        server.hub, server.url = self, f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server

    def stop(self):
        for server in (self.resolver, self.files):
            server.shutdown()
            server.server_close()

    def run(self, *arguments, script=COMMAND, **variables):
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments],
            env=self.environment | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert TOKEN not in done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        assert not self.leaked
        return done

    def convert(self, out, *options, **variables):
        done = self.run("convert", REPO, out, "--quant", "q4_k", "--force", *options, **variables)
        assert done.returncode == 0, done.stderr
        return out.read_bytes()

    def fetch_as_another_program(self, branch):
        script = (
            "import sys, huggingface_hub as hub\n"
            "for name in sys.argv[3:]: hub.hf_hub_download(sys.argv[1], name, revision=sys.argv[2])"
        )
        assert self.run(REPO, branch, *os.listdir(MINI), script=script).returncode == 0


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path / "hf")
    yield hub
    hub.stop()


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


def test_offline_takes_the_main_branch_and_no_other(hub, out, expected):
    hub.fetch_as_another_program("other")
    assert "main branch" in hub.run("convert", REPO, out, HF_HUB_OFFLINE="1").stderr
    hub.fetch_as_another_program("main")
    for blob in out.parents[1].glob(f"hf/hub/*/snapshots/{OTHER}/{WEIGHTS}"):
        os.utime(blob, (time.time() + 99,) * 2)
    assert hub.convert(out, HF_HUB_OFFLINE="1") == expected


def test_offline_follows_downloads_of_main_but_not_a_glance(hub, out, expected):
    hub.convert(out)
    hub.branches["main"] = OTHER
    assert hub.run("size", REPO).returncode == 0
    assert hub.convert(out, HF_HUB_OFFLINE="1") == expected
    assert hub.convert(out) == hub.convert(out, HF_HUB_OFFLINE="1") != expected


def test_a_file_that_was_not_fetched_is_not_taken_for_absent(hub, out):
    hub.convert(out)
    next(out.parents[1].glob("hf/hub/*/snapshots/*/tokenizer_config.json")).unlink()
    done = hub.run("convert", REPO, out, "--force", HF_HUB_OFFLINE="1")
    assert done.returncode == 2
    assert "lacks tokenizer_config.json" in done.stderr


def test_a_cached_model_works_while_the_hub_is_down(hub, out, expected):
    hub.outages = {"/": [503] * 99}
    assert "HTTP 503" in hub.run("convert", REPO, out).stderr
    hub.outages = {}
    hub.convert(out)
    hub.outages = {"/": [503] * 99}
    assert hub.convert(out) == expected
    hub.stop()
    assert hub.convert(out, "--stream") == expected
    assert f"cached revision {MAIN[:7]}" in hub.run("size", REPO).stderr


@pytest.mark.parametrize("options", [[], ["--stream"]])
def test_one_503_is_not_fatal(hub, out, expected, options):
    requests = ("/api/", "/config.json HEAD", "/tokenizer.json GET", f"{WEIGHTS} HEAD")
    hub.outages = {words: [503] for words in requests}
    assert hub.convert(out, *options) == expected
    assert not any(hub.outages.values())


def test_streaming_asks_the_resolver_only_when_a_signature_expires(hub, out, expected):
    hub.faults = [None] * 9 + ["expire"]
    assert hub.convert(out, "--stream", "--threads", "4") == expected
    assert len(hub.resolved) == 2


def test_streaming_waits_out_a_rate_limit(hub, out, expected):
    hub.limited_for = 2
    assert hub.convert(out, "--stream") == expected
    assert 2 <= len(hub.resolved) <= 3  # Before 1.0, huggingface_hub makes a try of its own.


def test_a_hub_that_serves_weights_itself_gets_the_token(hub, out, expected):
    hub.redirects = False
    assert hub.convert(out, "--stream") == expected
