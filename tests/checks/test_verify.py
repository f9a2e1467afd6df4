"""verify passes any converter's correct files, and says what is wrong with broken ones."""

import gguf
import numpy as np
import pytest

import ggtools
from tests.support import oracles
from tests.support.files import Broken, assert_refused, change_json, cli
from tests.support.places import MINI, SAMPLES

PREFIX = "tokenizer.ggml."
Q, K, DOWN = "blk.1.attn_q.weight", "blk.1.attn_k.weight", "blk.1.ffn_down.weight"


def unpermuted(rows, heads):
    return rows.reshape(heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def permuted(rows, heads):
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def swap(file, first, second):
    file.tensors[first], file.tensors[second] = file.tensors[second], file.tensors[first]


def rescale(file, name, factor):
    data, kind = file.tensors[name]
    kind = gguf.GGMLQuantizationType.Q4_0 if data.dtype == np.uint8 else kind
    values = gguf.quants.dequantize(data, file.tensors[name][1]) * factor
    file.tensors[name] = gguf.quants.quantize(values, kind), kind


def one_block(rows):
    half = rows.shape[1] // 2
    rows[200, half:] = rows[100, half:]


def swapped(items, a, b):
    items[a], items[b] = items[b], items[a]
    return items


def add(file, key, value, kind):
    file.keys[key] = value, [gguf.GGUFValueType[kind]]


# What is broken: the words that the report must hold, the first bad layer, and how to break it.
BREAKS = {
    "no permutation": ("order of its rows", 1, lambda f: f.alter(Q, lambda r: unpermuted(r, 8))),
    "K permuted by Q's heads": (
        K,
        1,
        lambda f: f.alter(K, lambda r: permuted(unpermuted(r, 2), 8)),
    ),
    "gate and up swapped": (
        "ffn_gate",
        1,
        lambda f: swap(f, "blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"),
    ),
    "layers swapped": (
        "attn_output",
        0,
        lambda f: swap(f, "blk.0.attn_output.weight", "blk.1.attn_output.weight"),
    ),
    "a rare token's row blank": (
        "1 of 512 rows (first: 500)",
        None,
        lambda f: f.alter("token_embd.weight", lambda r: r[500].fill(0)),
    ),
    "one block wrong": ("(first: 200)", 1, lambda f: f.alter(DOWN, one_block)),
    "a tensor 5% too large": (
        "times the source's",
        0,
        lambda f: rescale(f, "blk.0.ffn_up.weight", 1.05),
    ),
    "a norm plus one": ("off by 1", 1, lambda f: f.alter("blk.1.ffn_norm.weight", lambda r: r + 1)),
    "NaN": ("NaN", 1, lambda f: f.alter(DOWN, lambda r: r[7].view(np.uint8).fill(255))),
    "RoPE base": ("RoPE base", 0, lambda f: f.set("llama.rope.freq_base", 490000.0)),
    "RoPE base lost": (
        "is 500000 in the source but 10000",
        0,
        lambda f: f.keys.pop("llama.rope.freq_base"),
    ),
    "RoPE scaling": (
        "RoPE scaling",
        0,
        lambda f: add(f, "llama.rope.scaling.factor", 1.01, "FLOAT32"),
    ),
    "partial rotary": ("16 dimensions", 0, lambda f: f.set("llama.rope.dimension_count", 16)),
    "epsilon": ("norm epsilon", 0, lambda f: f.set("llama.attention.layer_norm_rms_epsilon", 1e-6)),
    "context": ("context length is 512", None, lambda f: f.set("llama.context_length", 4096)),
    "key type": ("demands UINT32", None, lambda f: add(f, "llama.block_count", 2, "INT32")),
    "KV heads": (
        "attn_k.weight has dimensions",
        None,
        lambda f: f.keys.pop("llama.attention.head_count_kv"),
    ),
    "missing tensor": (f"{DOWN} is missing", None, lambda f: f.tensors.pop(DOWN)),
    "unused tensor": (
        "does not use extra",
        None,
        lambda f: f.tensors.update({"extra": f.tensors[DOWN]}),
    ),
    "pre-tokenizer": ("token ids differ", None, lambda f: f.set(PREFIX + "pre", "qwen2")),
    "unknown pre-tokenizer": (
        "the source's is 'gpt-2'",
        None,
        lambda f: f.set(PREFIX + "pre", "nonsense"),
    ),
    "two tokens swapped": (
        "vocabulary differs",
        None,
        lambda f: f.set(PREFIX + "tokens", lambda t: swapped(t, 510, 511)),
    ),
    "merges": ("merges differ", None, lambda f: f.set(PREFIX + "merges", lambda m: m[:-1])),
    "special token made plain": (
        "token ids differ",
        None,
        lambda f: f.set(PREFIX + "token_type", lambda t: [3, 1, *t[2:]]),
    ),
    "BOS added": ("add_bos_token", None, lambda f: f.set(PREFIX + "add_bos_token", True)),
    "EOS lost": (
        "will stop at the ordinary token",
        None,
        lambda f: f.keys.pop(PREFIX + "eos_token_id"),
    ),
    "template changed": (
        "template",
        None,
        lambda f: f.set("tokenizer.chat_template", lambda t: t.replace("\\n", "")),
    ),
    "template lost": ("template is missing", None, lambda f: f.keys.pop("tokenizer.chat_template")),
}


@pytest.fixture(scope="module", params=["f32", "q4_k"])
def good(request, tmp_path_factory):
    return (
        ggtools.convert(MINI, tmp_path_factory.mktemp("good") / "good.gguf", request.param)
        .files[0]
        .path
    )


def test_the_unbroken_file_passes_without_our_own_key(good, out):
    file = Broken(good)
    del file.keys["ggtools.source"]
    result = cli("verify", MINI, file.save(out), "--json")
    assert (result.status, result.json["ok"], result.json["faults"], result.json["limits"]) == (
        0,
        True,
        [],
        [],
    )
    assert result.json["agreement"]["tokens"] == 64


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_file_fails_and_the_cause_is_named(good, out, name):
    words, layer, damage = BREAKS[name]
    damage(file := Broken(good))
    result = cli("verify", MINI, file.save(out), "--json")
    assert result.status == 1
    assert any(words in fault for fault in result.json["faults"]), result.json["faults"]
    assert result.json["first_bad_layer"] == layer


def test_a_blank_row_fails_even_where_feedback_may_move_much_error(out):
    ggtools.convert(MINI, out, "q2_k")
    (file := Broken(out)).alter("blk.1.attn_k.weight", lambda rows: rows[9].fill(0))
    # Row 9 of the file is row 20 of the source.
    assert "(first: 20)" in ggtools.verify(MINI, file.save(out)).faults[0]


def test_a_lost_stop_token_fails(sample, out):
    ggtools.convert(sample, out)
    change_json(sample / "generation_config.json", eos_token_id=[2, 1])
    assert "will not stop at '<|im_start|>'" in ggtools.verify(sample, out).faults[0]


def test_a_bos_that_the_source_itself_disputes_is_no_fault(sample, out):
    change_json(sample / "tokenizer_config.json", add_bos_token=True)
    assert "BOS is not added" in ggtools.convert(sample, out).notes[0]
    ggtools.edit(out, set={PREFIX + "add_bos_token": True}, in_place=True)
    report = ggtools.verify(sample, out)
    assert report.ok and "add_bos_token" in report.limits[0]


def test_a_setting_that_was_silently_dropped_fails(sample, out):
    ggtools.convert(sample, out)
    change_json(sample / "config.json", hidden_act="gelu")
    assert "activation is gelu in the source but silu" in ggtools.verify(sample, out).faults[0]


def test_a_file_that_fails_never_gets_its_name(sample, out, monkeypatch):
    from ggtools.families.common.rules import SAME

    out.write_text("earlier")
    monkeypatch.setattr("ggtools.families.common.layer.pair_halves", lambda _: SAME)
    result = cli("convert", sample, out, "--quant", "q4_k", "--verify", "--force")
    assert result.status == 1
    assert "attn_q.weight" in result.out
    assert [path.read_text() for path in out.parent.iterdir()] == ["earlier"]


def test_a_file_without_a_tokenizer_verifies_whatever_the_sources_is(sample, out):
    change_json(sample / "tokenizer.json", lambda t: t["model"].update(type="WordLevel"))
    assert_refused(cli("convert", sample, out), "WordLevel")
    assert "no tokenizer" in cli("convert", sample, out, "--no-tokenizer", "--verify").out


def test_bad_input_is_status_2(good, out, tmp_path):
    assert_refused(cli("verify", MINI, out), "model.gguf")
    out.write_bytes(good.read_bytes()[:-5000])
    assert_refused(cli("verify", MINI, out), "truncated")
    (tmp_path / "empty.txt").touch()
    assert_refused(cli("verify", MINI, good, "--text", tmp_path / "empty.txt"), "empty")


def test_several_files_are_ranked_and_plotted(out):
    files = [
        f.path
        for f in ggtools.convert(MINI, out.with_name("{quant}.gguf"), "q2_k,q8_0,q4_k_m").files
    ]
    text, picture = SAMPLES.parent / "ggtools/calibration/text.txt", out.with_name("plot.png")
    ranked = cli(
        "verify", MINI, *files, "--text", text, "--tokens", 1024, "--plot", picture, "--json"
    ).json
    assert [each["file"] for each in ranked] == [str(files[i]) for i in (1, 2, 0)]
    assert picture.read_bytes().startswith(b"\x89PNG")
    alone = ggtools.verify(MINI, files[2], text=text, tokens=1024).agreement
    assert (alone.tokens, alone.kl) == (1024, pytest.approx(ranked[1]["agreement"]["kl"]))
    assert "perplexity" in cli("verify", MINI, *files).out


def test_a_sequences_first_prediction_is_in_no_figure_unless_it_is_alone(out):
    ggtools.convert(MINI, out, "q2_k")
    one, two, three = (ggtools.verify(MINI, out, tokens=n).agreement for n in (1, 2, 3))
    assert (one.tokens, two.tokens) == (1, 2)
    assert one.kl > 0 and two.kl != one.kl
    assert (two.kl_error, two.cpu_kl_error, two.kl_99) == (0, 0, two.kl)
    assert three.kl_error > 0


def test_llama_cpps_own_conversion_of_a_real_model_passes_and_exports(out):
    folder = oracles.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    files = [
        oracles.their_conversion(folder, out, "bf16"),
        out.with_name("q4_k_m.gguf"),
        out.with_name("q2_k.gguf"),
    ]
    for path in files[1:]:
        oracles.run("llama-quantize", out, path, path.stem, 2)
    assert [report.faults for report in ggtools.rank(folder, files)] == [(), (), ()]
    ggtools.export(out, out.parent / "back")
    weights = [each / "model.safetensors" for each in (folder, out.parent / "back")]
    assert ggtools.diff(*weights).equal
    assert ggtools.verify(out.parent / "back", out).ok


@pytest.mark.parametrize("case", ["mistral", "mixtral", "gemma2", "phi3-longrope-partial"])
def test_llama_cpps_own_conversions_of_other_families_pass_and_export(tiny, case, out):
    oracles.their_conversion(tiny(case), out)
    assert ggtools.verify(tiny(case), out).faults == ()
    ggtools.export(out, out.parent / "back")
    ids = list(range(40, 90))
    np.testing.assert_allclose(
        *(oracles.transformers_logits(f, ids) for f in (out.parent / "back", tiny(case))), atol=1e-3
    )
