"""A hub and its file server, on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time
from urllib.parse import quote, unquote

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

    def send_file(self, repo, revision, name):
        """`hub.faults` are dealt out to successive range requests."""
        hub, data = self.server.hub, self.server.hub.repos[repo][revision][name]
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
        path, _, signature = self.path[1:].partition("?signature=")
        if int(signature) != hub.signature:
            return self.reply(403)
        return self.send_file(*map(unquote, path.split("/")))


class Resolver(Handler):
    """`hub.outages` maps a part of a request's line to the statuses that it gets first."""

    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        for words, statuses in hub.outages.items():
            if words in f"{path} {self.command}" and statuses:
                return self.reply(statuses.pop(0))
        is_listing = path.startswith("/api/models/")
        owner, model, *route = map(unquote, path.removeprefix("/api/models").split("/")[1:])
        repo = f"{owner}/{model}"
        if repo not in hub.repos:
            return self.reply(404, X_Error_Code="RepoNotFound")
        _, branch, *steps = route or ("revision", "main")
        revision = hub.branches.get(branch, branch)
        if (files := hub.repos[repo].get(revision)) is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if is_listing:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": repo, "sha": revision, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if (name := "/".join(steps)) not in files:
            return self.reply(404, X_Error_Code="EntryNotFound")
        if hub.gated or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(403, X_Error_Code="GatedRepo", X_Error_Message=f"{TOKEN} is refused")
        if name.endswith((".safetensors", ".gguf")) and hub.redirects:
            return self.redirect(repo, revision, name)
        return self.send_file(repo, revision, name)

    def redirect(self, repo, revision, name):
        hub, data = self.server.hub, self.server.hub.repos[repo][revision][name]
        path = "/".join(quote(each, safe="") for each in (repo, revision, name))
        hub.resolved.append(time.monotonic())
        if (left := hub.resolved[0] + hub.limited_for - time.monotonic()) > 0:
            return self.reply(429, RateLimit=f'"resolvers";r=0;t={int(left)}')
        return self.reply(
            302,
            Location=f"{hub.files.url}/{path}?signature={hub.signature}",
            X_Linked_Etag=hashlib.sha256(data).hexdigest(),
            X_Linked_Size=len(data),
            X_Repo_Commit=revision,
        )


class Hub:
    def __init__(self, home):
        self.repos = {REPO: REVISIONS}
        self.branches = {"main": MAIN, "other": OTHER, "refs/pr/3": OTHER, "a/b": OTHER}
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
