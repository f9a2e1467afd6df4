"""`ollama:NAME`. The first layout is as Ollama 0.24 writes it, the second as its source has it."""

import hashlib
import json
from pathlib import Path

import pytest

import ggtools
from tests.support.files import assert_refused, cli
from tests.support.marks import posix_only

LIBRARY = "manifests/registry.ollama.ai/library"


class Store:
    def __init__(self, path):
        self.path = path
        (path / "blobs").mkdir(parents=True)

    def blob(self, data):
        digest = hashlib.sha256(data).hexdigest()
        (self.path / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"digest": f"sha256:{digest}", "size": len(data)}

    def manifest(self, *layers):
        media = "application/vnd.ollama.image."
        entries = [self.blob(data) | {"mediaType": media + kind} for kind, data in layers]
        return {"schemaVersion": 2, "layers": entries}

    def add(self, place, manifest):
        (self.path / place).parent.mkdir(parents=True, exist_ok=True)
        (self.path / place).write_text(json.dumps(manifest))


@pytest.fixture
def store(tmp_path, monkeypatch, model):
    store = Store(tmp_path / "store")
    monkeypatch.setenv("OLLAMA_MODELS", str(store.path))
    monkeypatch.chdir(tmp_path)
    store.mini = store.manifest(("template", b"{{ .Prompt }}"), ("model", model.read_bytes()))
    store.add(f"{LIBRARY}/Mini/latest", store.mini)
    return store


@pytest.mark.parametrize(
    ("place", "name"),
    [
        (f"{LIBRARY}/Mini/latest", "mini"),
        (f"{LIBRARY}/llama3.2/1b", "library/llama3.2:1B"),
        ("manifests/registry.ollama.ai/me/tuned/v1", "me/tuned:v1"),
        ("manifests/hf.co/own/Repo-GGUF/Q4_K_M", "hf.co/own/Repo-GGUF:Q4_K_M"),
        ("manifests-v2/ollama.com/library/new/latest", "registry.ollama.ai/library/new"),
        ("manifests-v2/localhost%3A5000/me/new/latest", "localhost:5000/me/new"),
    ],
)
def test_a_name_finds_its_blob(store, model, place, name):
    store.add(place, store.mini)
    assert ggtools.diff(f"ollama:{name}", model).equal


def test_the_default_store_is_in_the_home_folder(store, model, tmp_path, monkeypatch):
    (tmp_path / ".ollama").mkdir()
    store.path.rename(tmp_path / ".ollama" / "models")
    monkeypatch.delenv("OLLAMA_MODELS")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert ggtools.diff("ollama:mini", model).equal


def test_parts_count_as_one_in_any_order(store, model, out):
    parts = ggtools.split(model, out.with_name("part.gguf"), "300kB").paths
    layers = [("model", part.read_bytes()) for part in reversed(parts)]
    store.add(f"{LIBRARY}/parts/latest", store.manifest(*layers))
    ggtools.merge("ollama:parts", "whole.gguf")
    assert ggtools.diff("whole.gguf", model).equal


def test_a_list_of_manifests_gives_llama_cpps_and_hides_an_older_entry(store, model):
    store.add(f"{LIBRARY}/both/latest", store.manifest(("model", b"stale")))
    children = [
        {"runner": "mlx", "digest": "sha256:" + "0" * 64},
        store.manifest(("model", b"another layout")) | {"runner": "ollama"},
        store.blob(json.dumps(store.mini).encode()) | {"runner": "llamacpp"},
    ]
    store.add("manifests-v2/ollama.com/library/both/latest", {"manifests": children})
    assert ggtools.diff("ollama:both", model).equal


def test_size_counts_the_projector_layer(store, model):
    ggtools.save("eyes.gguf", {"w": [1.0] * 8}, {"general.architecture": "clip"})
    layers = ("model", model.read_bytes()), ("projector", Path("eyes.gguf").read_bytes())
    store.add(f"{LIBRARY}/seeing/latest", store.manifest(*layers))
    assert ggtools.size("ollama:seeing").projector.parameters == 8
    assert ggtools.size("ollama:mini").projector is None


def test_what_is_not_one_gguf_model_is_refused(store):
    assert_refused(cli("dump", "ollama:absent"), "no model 'absent'", "It has Mini:latest")
    layer = store.mini["layers"][1]
    for manifest, words in [
        (store.manifest(("tensor", b"x")), "no GGUF file"),
        (store.manifest(("model", b"x"), ("adapter", b"y")), "--lora"),
        ({"layers": [layer | {"digest": "sha256:../../x"}]}, "not a SHA-256"),
        ({"layers": [layer | {"digest": "sha256:" + "0" * 64}]}, "cannot read"),
        ({"layers": 3}, "no GGUF file"),
    ]:
        store.add(f"{LIBRARY}/odd/latest", manifest)
        assert_refused(cli("dump", "ollama:odd"), words)


def test_the_store_is_never_written(store, model):
    blob = next(path for path in store.path.glob("blobs/*") if path.stat().st_size > 1000)
    change = "--set", "general.name=x"
    assert_refused(cli("edit", "ollama:mini", "--in-place", *change), "an output")
    assert_refused(cli("edit", blob, "--in-place", *change), "Ollama's store")
    assert_refused(cli("edit", "ollama:mini", blob, "--force", *change), "is an input")
    assert blob.read_bytes() == model.read_bytes()


@posix_only
def test_a_local_file_of_that_name_wins(store):
    ggtools.save("ollama:mini", {"w": [1.0]})
    assert ggtools.dump("ollama:mini").parameters == 1
