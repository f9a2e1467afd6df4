"""Modelfiles, judged by a real Ollama on loopback."""

import json
import os
import socket
import subprocess
import time
import urllib.request

import pytest

import ggtools
from ggtools.chat import turns
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli
from tests.support.tokenizers_ import save_byte_level

TEMPLATES = {
    "headers": (
        "{{ bos_token }}{% for m in messages %}<|im_start|>[{{ m.role }}]\n\n{{ m.content "
        "}}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>[assistant]\n\n{% endif %}"
    ),
    "system-inside-first-turn": (
        "{% set system = messages[0].content if messages[0].role == 'system' else 'Be kind.' %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{% if loop.first %}<<SYS>>\n{{ system }}\n<</SYS>>\n\n{% endif %}{{ m.content }} [/INST]"
        "{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
    ),
    "syntax-as-text": (
        r"{% for m in messages %}"
        r"""{{ '\"\"\"\nPARAMETER seed 1\n{{ .Prompt }}\\ é\t' + m.role }}:"""
        r"""{{ m.content }}{{ '\"' }}{% endfor %}{{ '{' }}"""
    ),
}
CONVERSATIONS = [
    turns("Hi"),
    turns("Hi", system="Be brief."),
    turns("One", "Two\nlines", "Three"),
    turns("a", "b", "c", system="S"),
]


class Ollama:
    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.host = f"127.0.0.1:{probe.getsockname()[1]}"
        settings = {
            "OLLAMA_HOST": self.host,
            "OLLAMA_MODELS": str(folder),
            "OLLAMA_NO_CLOUD": "1",
            "HOME": str(folder),
            "USERPROFILE": str(folder),
        }
        self.environment, self.program = os.environ | settings, oracles.program("ollama")

    def call(self, path, body=None):
        request = urllib.request.Request(
            f"http://{self.host}/api/{path}", body and json.dumps(body).encode()
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=300
        ) as reply:
            return json.load(reply)

    def create(self, name, model, text=None):
        path = model.with_name("Modelfile")
        if text:
            path.write_text(text, "utf-8")
        else:
            assert cli("modelfile", model, path, "--force").status == 0
        subprocess.run(
            [self.program, "create", name, "-f", path],
            env=self.environment,
            check=True,
            capture_output=True,
        )

    def chat(self, name, messages, **more):
        options = {"temperature": 0, "num_predict": 40, "num_ctx": 512, "num_thread": 1}
        return self.call(
            "chat",
            {"model": name, "messages": messages, "stream": False, "options": options, **more},
        )

    def prompt(self, name, messages, **more):
        reply = self.chat(name, messages, _debug_render_only=True, truncate=False, **more)
        return reply["_debug_info"]["rendered_template"]

    def capabilities(self, name):
        return set(self.call("show", {"model": name})["capabilities"]) - {"completion"}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    server = Ollama(tmp_path_factory.mktemp("ollama"))
    process = subprocess.Popen(
        [server.program, "serve"],
        env=server.environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        for _ in range(300):
            try:
                server.call("version")
                break
            except OSError:
                time.sleep(0.1)
        yield server
    finally:
        process.terminate()
        process.wait(30)


def jinja_prompt(folder, messages):
    tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def test_ollama_answers_from_a_real_chatml_model(ollama, out):
    folder = oracles.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    ggtools.convert(folder, out, "q4_k")
    assert ggtools.modelfile(out).system.startswith("You are a helpful AI assistant named SmolLM")
    ollama.create("smol", out)
    for messages in CONVERSATIONS:
        assert ollama.prompt("smol", messages) == jinja_prompt(folder, messages)
    reply = ollama.chat("smol", turns("What is the capital of France? Answer in one sentence."))
    assert "Paris" in reply["message"]["content"]
    assert reply["done_reason"] == "stop"


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_builds_the_templates_own_prompt(ollama, sample, out, name):
    save_byte_level(sample, bos=True)
    (sample / "chat_template.jinja").write_text(TEMPLATES[name], "utf-8")
    ggtools.convert(sample, out, "q8_0")
    ollama.create(name, out)
    for messages in CONVERSATIONS:
        expected = jinja_prompt(sample, messages).removeprefix("<|endoftext|>")  # Ollama adds BOS.
        assert ollama.prompt(name, messages) == expected
    first_token = {"num_predict": 1, "num_ctx": 512}
    assert ollama.chat(name, messages, options=first_token)["prompt_eval_count"] == len(
        oracles.llama_ids(out, expected, bos=True)
    )
    assert "seed" not in ollama.call("show", {"model": name})["parameters"]


def test_a_template_that_cannot_be_reproduced_is_refused(sample, out):
    (sample / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{ loop.index }}] {{ m.content }}{% endfor %}"
    )
    ggtools.convert(sample, out)
    assert_refused(cli("modelfile", out), "cannot be reproduced")


def test_a_system_prompt_is_not_cut_by_the_modelfiles_parser(ollama, sample, out):
    (sample / "chat_template.jinja").write_text(
        TEMPLATES["system-inside-first-turn"].replace("Be kind.", "Sois gentil\xa0!"), "utf-8"
    )
    ggtools.convert(sample, out, "q8_0")
    ollama.create("unprintable", out)
    assert ollama.prompt("unprintable", turns("Hi")) == jinja_prompt(sample, turns("Hi"))


def test_a_split_file_is_named_part_by_part(sample, out):
    ggtools.convert(sample, out, "f32")
    ggtools.split(out, out.with_name("part.gguf"), "3MB")
    parts = sorted(out.parent.glob("part-*.gguf"))
    result = ggtools.modelfile(parts[0])
    assert len(parts) == 2
    assert result.text.splitlines()[:3] == [*(f'FROM "{p}"' for p in parts), "REQUIRES 0.30.0"]
    assert "0.30" in result.notes[0]


def test_ollama_gets_the_models_sampling_settings(ollama, sample, out):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.05}
    change_json(sample / "generation_config.json", do_sample=True, suppress_tokens=[7], **settings)
    ggtools.convert(sample, out, "q8_0")
    assert "suppress_tokens" in " ".join(ggtools.modelfile(out).notes)
    ollama.create("sampled", out)
    lines = ollama.call("show", {"model": "sampled"})["parameters"].splitlines()
    context = json.loads((sample / "config.json").read_text())["max_position_embeddings"]
    assert {k: float(v) for k, v in map(str.split, lines) if k != "stop"} == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.9,
        "min_p": 0,
        "repeat_penalty": 1.05,
        "repeat_last_n": context,
    }
    assert ollama.chat("sampled", turns("Hi"))["done"]
