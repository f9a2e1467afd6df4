"""verify tells a rounding of the source from a rounding of anything else, with no false alarm."""

import re
import shutil
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggtools
from ggtools.checks.weights import Proof
from ggtools.dtypes import DTYPES
from ggtools.files import LocalFile
from ggtools.quant.layouts import LAYOUTS
from ggtools.quant.rounding import compare
from tests.support import oracles
from tests.support.files import Broken, change_json, change_weights, cli
from tests.support.places import ROOT, SAMPLES

MINI, PROSE = SAMPLES / "mini-llama", ROOT / "ggtools/calibration/text.txt"
DOWN = "blk.1.ffn_down.weight"


@pytest.fixture(autouse=True)
def fewer_tokens(monkeypatch):
    monkeypatch.setattr("ggtools.conversion.calibrator.FEEDBACK_TOKENS", 4096)
    monkeypatch.setattr("ggtools.conversion.calibrator.SENSITIVITY_TOKENS", 256)


def change_projections(folder, change):
    def each(tensors):
        for name in (name for name in tensors if "proj" in name):
            tensors[name] = tensors[name].astype("f4")
            change(tensors[name])

    change_weights(folder, each)


def fine_tune(folder, share):
    random = np.random.default_rng(0)
    change_projections(folder, lambda w: w.__iadd__(share * w.std() * random.normal(size=w.shape)))


def save_adapter(folder, share):
    """Rank 8 on every projection, each update `share` of its weight."""
    random, parts = np.random.default_rng(0), {}
    for name, weight in load_file(MINI / "model.safetensors").items():
        if "proj" in name:
            a, b = random.normal(size=(8, weight.shape[1])), random.normal(size=(len(weight), 8))
            b *= share * np.linalg.norm(weight.astype("f4")) / np.linalg.norm(b @ a)
            stem = "base_model.model." + name.removesuffix("weight")
            parts |= {
                stem + "lora_A.weight": a.astype("f4"),
                stem + "lora_B.weight": b.astype("f4"),
            }
    folder.mkdir()
    save_file(parts, folder / "adapter_model.safetensors")
    change_json(folder / "adapter_config.json", peft_type="LORA", r=8, lora_alpha=8)
    return folder


@pytest.mark.parametrize("name", ["f32", "f16", "bf16", *(str(each) for each in LAYOUTS)])
def test_weights_that_moved_by_a_thousandth_are_not_the_source(sample, out, name):
    ggtools.convert(MINI, out, tensor_types={"attn_|ffn_": name})
    assert ggtools.verify(MINI, out).proof == Proof(20, 0, None, None)
    fine_tune(sample, 0.001)
    report = ggtools.verify(sample, out)
    assert "nearest" in report.faults[0]
    assert (report.proof, report.first_bad_layer) == (None, 0)


@pytest.mark.parametrize("narrow", ["f16", "bf16"])
def test_a_pass_through_16_bits_is_allowed(sample, out, narrow):
    fine_tune(sample, 0.01)
    ggtools.convert(sample, out, narrow)
    for mix in ("q8_0", "q4_k_m", "f32"):
        oracles.run("llama-quantize", out, again := out.with_name(f"{mix}.gguf"), mix, 1)
        assert ggtools.verify(sample, again).proof.kind == "rounding"


@pytest.fixture(scope="module")
def lossless_and_imatrix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer")
    ggtools.convert(MINI, folder / "f32.gguf", "f32")
    return folder / "f32.gguf", ggtools.calibrate(MINI, folder / "imatrix.gguf").paths[0]


def test_every_mix_of_llama_quantize_passes_and_decodes_as_it_does(
    lossless_and_imatrix, sample, out
):
    lossless, imatrix = lossless_and_imatrix
    source = (oracles.llama_cpp_source() / "tools/quantize/quantize.cpp").read_text("utf-8")
    mixes = sorted(set(re.findall(r'\{ "(\w+)", *LLAMA_FTYPE_MOSTLY', source)))
    assert len(mixes) > 30
    jobs = {mix: (["--imatrix", imatrix], mix) for mix in mixes}
    jobs |= {f"plain-{mix}": ([], mix) for mix in mixes if re.match(r"Q\d_[01]|Q\d_K$|IQ4", mix)}
    for name in ("f8_e4m3", "mxfp4", "nvfp4"):
        jobs[name] = ["--tensor-type", f"ffn_={name}"], "Q8_0"
    files = [out.with_name(f"{name}.gguf") for name in jobs]
    for file, (options, mix) in zip(files, jobs.values(), strict=True):
        oracles.run("llama-quantize", *options, lossless, file, mix, 1)
        oracles.run("llama-quantize", "--allow-requantize", file, out, "f32", 1)
        theirs = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors}
        np.testing.assert_allclose(ggtools.read(ggtools.open(file), DOWN), theirs[DOWN], atol=1e-7)
    assert {tensor.dtype.name for f in files for tensor in ggtools.open(f).tensors.values()} >= {
        "Q1_0",
        "Q2_0",
        "F8_E4M3",
        "TQ1_0",
        "MXFP4",
        "NVFP4",
        "IQ1_S",
        "IQ2_XXS",
        "IQ3_S",
    }
    reports = ggtools.rank(MINI, files)
    assert {report.file: report.faults for report in reports if report.faults} == {}
    proved = [report.file for report in reports if report.proof.kind == "rounding"]
    assert not [f for f in files if str(f) not in proved and not re.match("IQ[123]", f.name)]
    fine_tune(sample, 0.003)
    assert not [report.file for report in ggtools.rank(sample, proved) if report.ok]


def test_scales_that_were_refitted_after_rounding_keep_the_order(lossless_and_imatrix, out):
    lossless, imatrix = lossless_and_imatrix
    oracles.run("llama-quantize", "--imatrix", imatrix, lossless, out, "q4_0", 1)
    stored, source = ggtools.open(out).tensors[DOWN], ggtools.read(ggtools.open(lossless), DOWN)
    _, sums = compare(source, stored.read(0, stored.rows), stored.dtype, 0)
    assert sums.misses.sum() > 100
    assert sums.inversions.sum() == 0


@pytest.mark.parametrize("factor", [0, 0.9, 1.1])
@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_k", "iq4_xs"])
def test_one_block_with_a_wrong_scale_fails(out, name, factor):
    def spoil(rows):
        size = DTYPES[name.upper()].size
        rows[77, size : size + 2].view(np.float16)[0] *= factor

    ggtools.convert(MINI, out, tensor_types={"ffn_down": name})
    (file := Broken(out)).alter(DOWN, spoil)
    assert "1 of 256 rows (first: 77)" in ggtools.verify(MINI, file.save(out)).faults[0]


@pytest.mark.parametrize("method", ["norms", "best"])
def test_one_expert_scaled_up_fails(tiny, out, method):
    def spoil(experts):
        experts[5].reshape(-1, 144)[:, :4].view(np.float16)[:] *= 1.15

    types = {"ffn_up_exps": "q4_k"}
    ggtools.convert(tiny("mixtral"), out, "q4_k", calibrate=method, tensor_types=types, verify=True)
    (file := Broken(out)).alter("blk.1.ffn_up_exps.weight", spoil)
    assert "in expert 5" in ggtools.verify(tiny("mixtral"), file.save(out)).faults[0]


def test_feedback_is_told_from_other_weights_and_gives_a_weaker_proof(sample, out):
    ggtools.convert(MINI, out, "q8_0", calibrate="best")
    verdict = cli("verify", MINI, out).out
    assert re.search(r"error bounds only, as 1\d of 20 tensors are rounded with error", verdict)
    ggtools.edit(out, remove=["ggtools.rounding"], in_place=True)  # As another tool would write it.
    assert ggtools.verify(MINI, out).proof.kind == "bounds"
    fine_tune(sample, 0.003)  # It misses about as many levels as feedback does.
    ggtools.convert(sample, out, "q8_0", force=True)
    assert "made from other weights" in ggtools.verify(MINI, out).faults[0]


@pytest.mark.parametrize("mix", ["q8_0", "q4_k"])
def test_with_feedback_the_adapters_update_must_be_in_the_file(tmp_path, out, mix):
    adapter = save_adapter(tmp_path / "adapter", 0.008)
    file = ggtools.convert(MINI, out, mix, calibrate="best", lora=adapter, verify=True).files[0]
    assert file.report.proof.update == pytest.approx(1, abs=0.1)
    ggtools.convert(MINI, out, mix, calibrate="best", force=True)
    assert "seems to be made from the base" in str(ggtools.verify(MINI, out, lora=adapter).faults)


def test_a_merge_that_rounded_the_update_to_bf16_first_is_allowed(sample, tmp_path, out):
    adapter = save_adapter(tmp_path / "adapter", 0.2)
    parts = load_file(adapter / "adapter_model.safetensors")

    def merge(tensors):
        for name in (name for name in tensors if "proj" in name):
            a, b = (parts[f"base_model.model.{name[:-6]}lora_{side}.weight"] for side in "AB")
            tensors[name] += (b @ a).astype(ml_dtypes.bfloat16)

    change_weights(sample, merge)
    ggtools.convert(sample, out, "q8_0")
    assert ggtools.verify(MINI, out, lora=adapter).proof.kind == "rounding"


def _dead_rows(weight):
    weight[:35] *= np.repeat([0, 1e-4, 1e-2, 1e-30], [10, 10, 10, 5])[:, None]


def _uneven(weight):
    random = np.random.default_rng(0)
    weight *= 0.4 * np.exp(
        random.normal(size=weight.shape[1]) + random.normal(size=(len(weight), 1))
    )


AWKWARD = {
    "outlier columns": lambda w: w.__setitem__((..., [7, 100]), 30 * w[:, [7, 100]]),
    "outlier rows": lambda w: w.__setitem__([3, 40], 50 * w[[3, 40]]),
    "dead rows": _dead_rows,
    "uneven": _uneven,
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_best_files_of_awkward_weights_pass_and_a_wrong_block_in_them_does_not(sample, out, kind):
    change_projections(sample, AWKWARD[kind])
    ladder, mixes = out.with_name("{quant}.gguf"), "q2_k,q3_k_m,q4_0,q6_k,q8_0,q4_k_m"
    last = ggtools.convert(sample, ladder, mixes, calibrate="best", verify=True).files[-1].path
    up = "blk.0.ffn_up.weight"
    row = int(np.linalg.norm(ggtools.read(ggtools.open(last), up), axis=1).argmax())
    (file := Broken(last)).alter(up, lambda rows: rows.__setitem__(row, rows[row - 1]))
    assert f"(first: {row})" in ggtools.verify(sample, file.save(out)).faults[0]


@pytest.mark.parametrize("mix", ["iq3_s", "iq3_xxs", "iq2_m", "iq2_xxs", "iq1_m"])
def test_outliers_that_a_codebook_clips_are_no_fault(sample, out, mix):
    change_projections(sample, AWKWARD["outlier columns"])
    assert ggtools.convert(sample, out, mix, verify=True).files[0].report.ok


def test_huge_columns_under_tiny_norms_are_no_fault(sample, out):
    def change(tensors):
        for name, weight in tensors.items():
            if re.search("layernorm|[qkv]_proj|gate_proj|up_proj", name):
                weight[..., [7, 100, 200]] *= 0.01 if weight.ndim == 1 else 100

    change_weights(sample, change)
    assert (
        ggtools.convert(sample, out, "q8_0", verify=True).files[0].report.proof.kind == "rounding"
    )


@pytest.mark.parametrize("mix", ["f32", "q4_k", "q2_k"])
@pytest.mark.parametrize("case", ["llama", "gpt-oss"])
def test_the_layer_check_alone_finds_scrambled_rows(tiny, tmp_path, out, monkeypatch, case, mix):
    folder = tiny(case)
    if case == "gpt-oss":  # As released: with a range that llama.cpp rounds.
        folder = shutil.copytree(folder, tmp_path / "model")
        change_json(folder / "config.json", lambda c: c["rope_parameters"].update(truncate=False))
    ggtools.convert(folder, out, mix, verify=True)
    monkeypatch.setattr("ggtools.checks.verification.judge_weights", lambda *_: ([], None))
    (file := Broken(out)).alter("blk.1.attn_v.weight", lambda rows: np.roll(rows, 1, axis=0))
    report = ggtools.verify(folder, file.save(out))
    assert [fault[:17] for fault in report.faults] == ["layer 1 is off by"]


def test_the_source_is_read_once(tiny, out, monkeypatch):
    folder, counts = tiny("mixtral"), []
    ggtools.convert(folder, out, "q4_k")
    read = LocalFile.read

    def counting(file, offset, count):
        counts.append(count * file.name.endswith("safetensors"))
        return read(file, offset, count)

    monkeypatch.setattr(LocalFile, "read", counting)
    assert ggtools.verify(folder, out).ok
    assert 1 <= sum(counts) / (folder / "model.safetensors").stat().st_size < 1.02


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_grows_with_neither_the_tokens_nor_the_text(out, tmp_path):
    def peak(arguments):
        script = (
            f"import ggtools; ggtools.verify({str(MINI)!r}, {str(out)!r}, threads=1, {arguments});"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        return int(subprocess.check_output([sys.executable, "-c", script]))

    ggtools.convert(MINI, out, "q8_0", verify=True)
    (text := tmp_path / "large.txt").write_text("Some plain words. " * 6_000_000)
    assert max(peak("tokens=30_000"), peak(f"text={str(text)!r}")) < 1.15 * peak("tokens=3000")


def test_the_cpu_figure_is_llama_perplexitys(out):
    folder = oracles.hub_model("openai-community/gpt2")
    files = ggtools.convert(
        folder, out.with_name("{quant}.gguf"), "f32,q4_k_m", calibrate="norms"
    ).files
    options = ["-c", 512, "-t", 1, "--kl-divergence-base", out]
    oracles.run("llama-perplexity", *options, "-m", files[0].path, "-f", PROSE, "--chunks", 1)
    done = oracles.run("llama-perplexity", *options, "-m", files[1].path, "--kl-divergence")
    theirs = float(re.search(rb"Mean +KLD: +(\S+)", done.stdout + done.stderr)[1])
    ours = ggtools.verify(folder, files[1].path, text=PROSE, tokens=512).agreement
    assert ours.cpu_kl == pytest.approx(theirs, rel=0.15)  # It scores only the later half.
    assert ours.kl < theirs / 4


def test_a_lora_really_trained_passes_and_its_base_fails(tmp_path):
    torch, peft = oracles.library("torch"), oracles.library("peft")
    base = oracles.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(base)
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(oracles.load_in_transformers(base), settings)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    for ids in torch.tensor(tokenizer(PROSE.read_text("utf-8")[:3000]).input_ids[:384]).reshape(
        8, 1, -1
    ):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(adapter := tmp_path / "adapter")
    model.merge_and_unload().to(torch.bfloat16).save_pretrained(merged := tmp_path / "merged")
    for file in base.glob("*token*"):  # transformers would save another splitting rule.
        shutil.copyfile(file, merged / file.name)

    def ladder(name, source, **options):
        result = ggtools.convert(
            source, tmp_path / f"{name}-{{quant}}.gguf", "q8_0,q4_k,iq4_xs", **options
        )
        return [str(file.path) for file in result.files]

    plain, tuned, adapted = (
        ladder("base", base),
        ladder("tuned", merged),
        ladder("lora", base, lora=adapter),
    )
    for reports, good in (
        (ggtools.rank(merged, plain + tuned, tokens=8), tuned),
        (ggtools.rank(base, plain + tuned + adapted, lora=adapter, tokens=8), tuned + adapted),
    ):
        assert {report.file for report in reports if report.ok} == set(good)
        for report in reports:
            assert report.ok or any("made from other weights" in fault for fault in report.faults)
