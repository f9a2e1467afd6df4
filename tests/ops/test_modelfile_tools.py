"""Tools and thinking in Modelfiles: a real Ollama's prompts against transformers'."""

# ruff: noqa: F811
import json
import urllib.error

import numpy as np
import pytest
import safetensors.numpy

import ggtools
from ggtools.chat import turns
from ggtools.formats.ollama import renderers
from tests.ops.test_modelfile import ollama  # noqa: F401
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli

# Keys are in the order in which Ollama writes them.
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Runs {name}.",
            "parameters": {
                "type": "object",
                "required": ["text"],
                "properties": {
                    "text": {"type": "string", "description": 'If a<b: "x\\y", \u2028ü'}
                },
            },
        },
    }
    for name in ("search", "shell")
]
TOOLS[1]["function"]["parameters"] = {"type": "object", "properties": {}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", *calls, thinking=""):
    return {"role": "assistant", "content": text, "thinking": thinking, "tool_calls": list(calls)}


def call(number, **arguments):
    return {"id": f"call{number:05}", "function": {"name": "search", "arguments": arguments}}


def result(number, text):
    return {"role": "tool", "content": text, "tool_call_id": f"call{number:05}"}


SYSTEM = {"role": "system", "content": "Be brief."}
LOOKED_UP = [
    user(" What is a&b?\n"),
    assistant("", call(1, more={"depth": [], "top": 2.5}, text="a & b"), thinking="Look.\n"),
    result(1, '{"hits": 0}'),
]
CONVERSATIONS = [
    [user("Hi")],
    [SYSTEM, user("One"), assistant("Two", thinking="Hm.\n"), user("Three")],
    LOOKED_UP,
    [
        SYSTEM,
        *LOOKED_UP,
        assistant("Again.", call(2)),
        result(2, "é"),
        assistant("No."),
        user("Oh"),
    ],
    [user("Both"), assistant("", call(1, text="a"), call(2)), result(1, "A"), result(2, "B")],
]
CAPABILITIES = {
    "Qwen-Qwen3-0.6B": {"tools", "thinking"},
    "Qwen-Qwen2.5-7B-Instruct": {"tools"},
    "meta-llama-Llama-3.2-3B-Instruct": {"tools"},
    "mistralai-Mistral-Nemo-Instruct-2407": {"tools"},
    "mistralai-Ministral-3-14B-Reasoning-2512": {"tools", "thinking"},
    "Mistral-Small-3.2-24B-Instruct-2506": {"tools"},
    "ibm-granite-granite-4.0": {"tools"},
    "HuggingFaceTB-SmolLM3-3B": {"thinking"},
    "GLM-4.6": {"thinking"},
}


def stock(name):
    return (oracles.llama_cpp_source() / "models" / "templates" / f"{name}.jinja").read_text(
        "utf-8"
    )


def convert_with(template, sample, out):
    (sample / "chat_template.jinja").write_text(template, "utf-8")
    ggtools.convert(sample, out, "q8_0")
    return ggtools.modelfile(out)


def for_transformers(message):
    converted = {key: value for key, value in message.items() if value or key == "content"}
    if "thinking" in converted:
        converted["reasoning_content"] = converted.pop("thinking")
    return converted


def assert_same_prompts(server, name, folder, conversations):
    tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(folder)
    capabilities = server.capabilities(name)
    for messages in conversations:
        for tools in (None, TOOLS) if "tools" in capabilities else (None,):
            for think in (True, False) if "thinking" in capabilities else (None,):
                expected = tokenizer.apply_chat_template(
                    [for_transformers(message) for message in messages],
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=True,
                    **({} if think is None else {"enable_thinking": think}),
                )
                assert server.prompt(name, messages, tools=tools, think=think) == expected


@pytest.mark.parametrize("name", CAPABILITIES)
def test_ollama_builds_a_real_templates_prompts(ollama, sample, out, name):
    notes = convert_with(stock(name), sample, out).notes
    ollama.create("real", out)
    assert ollama.capabilities("real") == CAPABILITIES[name]
    assert ["0.30" in note for note in notes] == ([True] if name == "GLM-4.6" else [])
    count = 5 if "tools" in CAPABILITIES[name] else 2
    if "Llama" in name:  # It refuses two calls at once.
        count = 4
    assert_same_prompts(ollama, "real", sample, CONVERSATIONS[:count])


def test_a_template_for_tools_alone_is_used_with_tools(ollama, sample, out):
    with_tools = stock("Qwen-Qwen2.5-7B-Instruct")
    (sample / "additional_chat_templates").mkdir()
    (sample / "additional_chat_templates" / "tool_use.jinja").write_text(with_tools, "utf-8")
    convert_with(with_tools.replace("You are Qwen", "You have no tools"), sample, out)
    ollama.create("named", out)
    assert "tools" in ollama.capabilities("named")
    assert_same_prompts(ollama, "named", sample, CONVERSATIONS)


def test_the_date_is_that_of_the_request(sample, out):
    text = convert_with(stock("meta-llama-Llama-3.2-3B-Instruct"), sample, out).text
    assert 'Today Date: " }}{{ slice currentDate 8 }}' in text


def make_it_say(text, sample):
    """Every token's embedding points one way, and that of a new token, `text`, is the longest."""
    tokenizer = oracles.library("tokenizers").Tokenizer.from_file(str(sample / "tokenizer.json"))
    tokenizer.add_tokens([text])
    tokenizer.save(str(sample / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    change_json(sample / "config.json", vocab_size=size)
    with safetensors.safe_open(sample / "model.safetensors", "numpy") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    weights = {name: np.full(shape, 1e-3, np.float32) for name, shape in shapes.items()}
    embeddings = np.ones((size, shapes["model.norm.weight"][0]), np.float32)
    embeddings[-1] = 2
    weights["model.norm.weight"][:] = 1
    weights["model.embed_tokens.weight"] = embeddings
    safetensors.numpy.save_file(weights, sample / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (
            "Qwen-Qwen3-0.6B",
            '<think>Hm.</think>\n\n<tool_call>\n{"name": "search", "arguments": ARGS}',
        ),
        ("meta-llama-Llama-3.2-3B-Instruct", '{"name": "search", "parameters": ARGS}'),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            "[THINK]Hm.[/THINK][TOOL_CALLS]search[ARGS]ARGS",
        ),
    ],
    ids=["qwen3", "llama", "ministral"],
)
def test_ollama_finds_the_thinking_and_calls_in_a_reply(ollama, sample, out, name, said):
    before, _, after = said.rpartition("ARGS")
    make_it_say(before + json.dumps({"text": "moon"}) + after, sample)
    convert_with(stock(name), sample, out)
    ollama.create("caller", out)
    options = {"temperature": 0, "num_predict": 1, "num_ctx": 512, "num_thread": 1}
    message = ollama.chat("caller", turns("Hi"), tools=TOOLS, options=options)["message"]
    (made,) = (each["function"] for each in message["tool_calls"])
    assert (made["name"], made["arguments"]) == ("search", {"text": "moon"})
    assert message.get("thinking") == ("Hm." if "Hm." in said else None)
    assert not message["content"].strip()


@pytest.mark.parametrize("renderer", renderers.RENDERERS, ids=lambda each: each.name)
def test_a_renderers_digests_are_of_ollamas_prompts(ollama, sample, out, renderer):
    ggtools.convert(sample, out, "q8_0")
    ollama.create("plain", out)
    built_in = {"renderer": renderer.name, "parser": renderer.parser}
    ollama.call("create", {"model": "built-in", "from": "plain", "stream": False, **built_in})

    def prompter(asked):
        prompt = ollama.prompt("built-in", asked.messages, tools=asked.tools, think=asked.think)
        return prompt.removeprefix("<bos>")

    assert renderers.chat_digest(prompter) == renderer.chat_digest
    assert renderers.whole_digest(prompter) == renderer.whole_digest


def test_a_stock_template_gets_its_renderer(ollama, sample, out):
    made = convert_with("{# Reformatted. #}" + stock("Qwen3.5-4B"), sample, out)
    assert "RENDERER qwen3.5\nPARSER qwen3.5\n" in made.text
    assert "spells the JSON" in made.notes[0]
    ollama.create("stock", out)
    assert ollama.capabilities("stock") == {"tools", "thinking"}


@pytest.mark.parametrize(
    "change", [("# Tools", "# Skills"), ("<|im_start|>user", "<|im_start|>me")]
)
def test_a_changed_template_does_not(ollama, sample, out, change):
    made = convert_with(stock("Qwen3.5-4B").replace(*change), sample, out)
    assert "RENDERER" not in made.text
    assert made.notes == ("for tools, use Ollama 0.30 or later, which runs the model's Jinja",)
    ollama.create("tuned", out)
    assert ollama.capabilities("tuned") == {"thinking"}
    assert_same_prompts(ollama, "tuned", sample, CONVERSATIONS[:2])


def as_architecture(architecture, template, sample, out):
    """Only the header says so, which is all that `modelfile` and `ollama create` read."""
    convert_with(template, sample, out)
    ggtools.edit(out, set={"general.architecture": architecture}, in_place=True)


def test_gemma_4_gets_the_renderer_for_its_template_not_for_its_size(sample, out):
    as_architecture("gemma4", stock("google-gemma-4-31B-it"), sample, out)
    made = ggtools.modelfile(out)
    assert "RENDERER gemma4-large\nPARSER gemma4\n" in made.text
    assert not made.notes


@pytest.mark.parametrize("architecture", ["gemma4", "nemotron_h"])
def test_a_template_that_ollama_would_overrule_is_refused(ollama, sample, out, architecture):
    as_architecture(architecture, stock("Qwen-Qwen3-0.6B"), sample, out)
    assert_refused(cli("modelfile", out), "whatever a Modelfile says")
    ollama.create("overruled", out, f'FROM "{out}"\nTEMPLATE "{{{{ .Prompt }}}}"')
    assert "RENDERER" in ollama.call("show", {"model": "overruled"})["modelfile"]


def test_an_imposed_renderer_that_differs_a_little_is_noted(sample, out):
    as_architecture("nemotron_h_moe", stock("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"), sample, out)
    assert "differs from this chat template" in ggtools.modelfile(out).notes[0]


def test_gpt_oss_is_left_to_its_jinja(sample, out):
    as_architecture("gpt-oss", stock("openai-gpt-oss-120b"), sample, out)
    text = ggtools.modelfile(out).text
    assert "REQUIRES 0.30.0" in text
    assert "<|start|>" not in text


def test_an_old_ollama_fails_aloud_on_a_template_that_needs_jinja(ollama, sample, out):
    numbered = (
        "{{ tools or '' }}{% for m in messages %}[{{ loop.index }}] {{ m.content }}{% endfor %}"
    )
    assert "REQUIRES 0.30.0" in convert_with(numbered, sample, out).text
    ollama.create("numbered", out)
    with pytest.raises(urllib.error.HTTPError) as failure:
        ollama.prompt("numbered", turns("Hi"))
    with failure.value as reply:
        assert "needs Ollama 0.30" in reply.read().decode()
