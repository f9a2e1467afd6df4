"""People who come from llama.cpp's tools are told our spelling."""

import re

import pytest

from ggtools.cli import main, spellings
from tests.support.files import assert_refused, cli
from tests.support.places import MINI


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["quantize", "a.gguf", "b.gguf", "Q4_K_M"], "ggtools convert SOURCE OUTPUT --quant"),
        (["llama-gguf-split", "--merge"], "ggtools merge"),
        (["convert_lora_to_gguf.py"], "--adapter"),
        (["convert", MINI, "--outtype=f16"], "use --quant"),
        (["convert", MINI, "--outfile", "a.gguf"], "after the source"),
        (["size", MINI, "-ctk", "q8_0"], "--cache"),
        (["generate", "-m", MINI], "name the model first"),
    ],
)
def test_llama_cpps_spelling_gets_a_pointer(arguments, words):
    assert_refused(cli(*arguments), words)


@pytest.mark.parametrize("arguments", [["nonsense"], ["dump", MINI, "--outtype", "f16"]])
def test_any_other_mistake_gets_the_usage(arguments):
    result = cli(*arguments)
    assert result.status == 2
    assert "Usage:" in result.err


def test_pointers_lead_from_options_that_we_lack_to_ones_that_we_have():
    def options(command):
        return {
            name
            for each in main.commands[command].params
            for name in each.opts + each.secondary_opts
        }

    for command, pointers in spellings._OPTIONS.items():
        assert not options(command) & set(pointers)
        assert set(re.findall("--[a-z-]+", " ".join(pointers.values()))) <= options(command)
    for command, rest in re.findall(
        r"`ggtools (\w+)(.*?)`", " ".join(spellings._COMMANDS.values())
    ):
        assert set(re.findall("--[a-z-]+", rest)) <= options(command)


@pytest.mark.parametrize(
    ("option", "kind", "names"),
    [
        ("--token-embedding-type", "q8_0", "token_embd.weight"),
        ("--pure", "q8_0", "token_embd.weight blk.0.attn_q.weight blk.1.ffn_down.weight"),
    ],
)
def test_the_patterns_in_pointers_match(out, option, kind, names):
    rule = spellings.for_option("convert", option).split()[-1].strip("'").replace("TYPE", kind)
    result = cli("convert", MINI, out, "--quant=q4_k", "--tensor-type", rule, "--dry-run", "--json")
    types = {tensor["name"]: tensor["type"] for tensor in result.json["files"][0]["tensors"]}
    assert {types[name] for name in names.split()} == {kind.upper()}
