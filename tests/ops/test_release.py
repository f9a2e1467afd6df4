"""A release is whole, true and safe to upload, and a rerun keeps just what it may."""

import hashlib
import os
import shlex
import shutil
from collections import Counter

import filelock
import numpy as np
import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects, validate_repo_id
from markdown_it import MarkdownIt

import ggtools
from ggtools.checks import plot
from ggtools.conversion import writing
from ggtools.conversion.calibrator import Calibrator
from ggtools.files import LocalFile
from ggtools.formats import imatrix
from ggtools.ops.sources import open_model
from ggtools.publishing import quality
from tests.source.test_trained import save_adapter
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli, set_value
from tests.support.places import MINI

TWO = "q8_0,q4_k_m"
CARD = "---\nlicense: other\nlicense_link: LICENSE\nlanguage: [no]\ntags: [onnx, tiny]\n---\n"


@pytest.fixture
def hub(tmp_path):
    return tmp_path / "hub"


@pytest.fixture
def cached(tmp_path):
    """The sample, as the hub's cache holds a model."""
    folder = shutil.copytree(MINI, tmp_path / "models--owner--Mini-1M" / "snapshots" / "abc")
    (folder / "README.md").write_text(CARD)
    (folder / "LICENSE").write_text("Share it.")
    return folder


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    """Drawing takes longer than all the rest."""
    if "plot" not in request.node.name:
        monkeypatch.setattr(plot, "is_possible", lambda: False)


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def kept(result):
    return {file.quant for file in result.files if file.was_kept}


def interrupt(stage):
    def progress(name, done, total):
        if name == stage:
            raise KeyboardInterrupt

    return progress


def test_a_release_is_whole_and_has_its_plot(cached, hub, tmp_path):
    result = cli("release", cached, hub, "--repo", "me/Mini-GGUF")
    assert result.status == 0, result
    models = [f"Mini-1M-{mix}.gguf" for mix in ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M")]
    ggufs = [*models, "Mini-1M-imatrix.gguf"]
    files = visible(hub)
    assert set(files) == {*ggufs, "README.md", "SHA256SUMS", "LICENSE", "quality.png"}
    assert files["quality.png"].startswith(b"\x89PNG")
    sums = {f"{hashlib.sha256(files[name]).hexdigest()}  {name}" for name in ggufs}
    assert set(files["SHA256SUMS"].decode().splitlines()) == sums
    everything = [path for path in hub.rglob("*") if path.is_file()]
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in everything)

    card = ModelCard(files["README.md"].decode())
    assert card.data.to_dict() == {
        "base_model": ["owner/Mini-1M"],
        "base_model_relation": "quantized",
        "license": "other",
        "license_link": "LICENSE",
        "language": ["no"],
        "pipeline_tag": "text-generation",
        "tags": ["gguf", "tiny"],
    }
    assert "on 128 tokens" in card.text and "llama-server -hf me/Mini-GGUF:Q4_K_M" in card.text
    report = ggtools.verify(cached, hub / models[3], text=quality.BUILT_IN_TEXT, tokens=128)
    assert report.ok and f"| {report.kl:.4f} +/-" in card.text

    *command, excluded = shlex.split(result.out.splitlines()[-1])
    assert command == ["hf", "upload", "me/Mini-GGUF", str(hub), ".", "--exclude"]
    names = [path.relative_to(hub).as_posix() for path in everything]
    assert set(filter_repo_objects(names, ignore_patterns=excluded)) == set(files)


def test_the_plots_points_are_labelled(model, tmp_path):
    from matplotlib import rc_context

    figures = ggtools.verify(MINI, model).agreement
    with rc_context({"svg.fonttype": "none"}):
        picture = plot.draw([("m-1B-Q8_0.gguf", 2, figures), ("m-1B-$a$.gguf", 1, figures)], "svg")
    assert b"> Q8_0<" in picture and b"> $a$<" in picture


def test_the_source_is_read_once_to_write_and_once_to_verify(hub, monkeypatch):
    counts = Counter()
    read = LocalFile.read

    def counted(file, offset, count):
        counts[file.path.name] += count
        return read(file, offset, count)

    monkeypatch.setattr(LocalFile, "read", counted)
    ggtools.release(MINI, hub, threads=1)
    assert counts["model.safetensors"] < 2.2 * (MINI / "model.safetensors").stat().st_size


@pytest.mark.parametrize("case", [None, "mixtral", "gpt2"])
def test_the_matrix_is_what_a_pass_of_its_own_measures(tiny, case, hub):
    source = tiny(case) if case else MINI
    path = ggtools.release(source, hub, "q4_0").others[0]
    calibrator = Calibrator(open_model(source, None).gguf, None, 1, None)
    expected = calibrator.importance(calibrator.ids(512, excerpt=32))
    found = imatrix.read(LocalFile.at(path))
    assert found.keys() == expected.keys()
    for name, entry in expected.items():
        np.testing.assert_allclose(found[name].means(), entry.means(), rtol=1e-3)


def test_llama_quantize_takes_the_matrix(hub, out):
    result = ggtools.release(MINI, hub, "bf16,q4_k")
    oracles.run(
        *(oracles.program("llama-quantize"), "--imatrix", result.others[0]),
        *(result.files[0].path, out, "q2_k_s", 1),
    )
    assert ggtools.verify(MINI, out).ok


def test_a_rerun_keeps_what_was_finished(sample, hub, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ggtools.release(sample, hub, TWO, progress=interrupt("writing"))
    assert not hub.exists()
    with pytest.raises(KeyboardInterrupt):
        ggtools.release(sample, hub, TWO, progress=interrupt("running layers"))
    assert not visible(hub)
    result = ggtools.release(sample, hub, TWO, progress=interrupt("writing"))
    assert kept(result) == {"q8_0", "q4_k_m"}
    again = ggtools.release(sample, hub, TWO, progress=interrupt("running layers"))
    assert again.files == result.files

    (hub / result.others[0].name).unlink()
    assert kept(ggtools.release(sample, hub, f"{TWO},q2_k")) == {"q8_0", "q4_k_m"}
    ggtools.release(sample, tmp_path / "at-once", f"{TWO},q2_k")
    assert visible(hub) == visible(tmp_path / "at-once")

    longer = ggtools.release(sample, hub, f"{TWO},q2_k", tokens=200, progress=interrupt("writing"))
    assert longer.files[0].quality.agreement.tokens == 200
    assert "on 200 tokens" in (hub / "README.md").read_text("utf-8")


def test_a_file_that_fails_is_never_released(hub, monkeypatch):
    write = writing.write

    def faulty(*arguments, **options):
        files = write(*arguments, **options)
        np.memmap(files[1].path, mode="r+")[-100_000:-99_000] ^= 0x11
        return files

    with monkeypatch.context() as patch:
        patch.setattr(writing, "write", faulty)
        result = cli("release", MINI, hub, "--quant", TWO)
    assert result.status == 1 and "Q4_K_M" in result.out and not visible(hub)
    assert kept(ggtools.release(MINI, hub, TWO)) == {"q8_0"}


def change_a_weight_unseen(sample, hub):
    weights = sample / "model.safetensors"
    before = weights.stat()
    set_value(sample, 0.5)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))


def damage_a_file(sample, hub):
    np.memmap(next(hub.glob("*Q4_K_M.gguf")), mode="r+")[-1] ^= 1


def other_text(sample, hub):
    (sample / "text.txt").write_text("Quite other words. " * 50)


@pytest.mark.parametrize(
    ("change", "options", "still_good"),
    [
        (change_a_weight_unseen, {}, set()),
        (lambda sample, _: change_json(sample / "config.json", rms_norm_eps=1e-3), {}, set()),
        (lambda sample, _: change_json(sample / "a/adapter_config.json", lora_alpha=3), {}, set()),
        (other_text, {}, {"q8_0"}),
        (damage_a_file, {}, {"q8_0"}),
        (lambda _, hub: (hub / "README.md").write_text("mine"), {}, {"q8_0", "q4_k_m"}),
        (lambda _, hub: (hub / ".ggtools/release.json").write_text('{"a": 1}'), {}, set()),
        (None, {"set": {"general.name": "Other"}}, set()),
        (None, {"quant": "q8_0"}, {"q8_0"}),
        (None, {"split_size": "500kB"}, set()),
    ],
)
def test_nothing_stale_is_kept_and_nothing_is_lost_unasked(
    sample, hub, change, options, still_good
):
    (sample / "text.txt").write_text("Some words of my own. " * 50)
    usual = {"quant": TWO, "text": sample / "text.txt", "lora": save_adapter(sample / "a")}
    ggtools.release(sample, hub, **usual, tokens=16)
    (hub / "mine.gguf").write_text("not ours")
    if change:
        change(sample, hub)
    before = visible(hub)
    with pytest.raises(ggtools.GGToolsError, match="--force"):
        ggtools.release(sample, hub, **usual | options, tokens=16)
    assert visible(hub) == before
    result = ggtools.release(sample, hub, **usual | options, tokens=16, force=True)
    assert kept(result) == still_good
    listed = {path.name for file in result.files for path in file.paths}
    assert set(visible(hub)) == listed | {path.name for path in result.others} | {"mine.gguf"}
    assert "also holds mine.gguf" in result.notes[-1]


def test_a_models_text_stays_text(sample, hub):
    name = "<script>x</script> [a](b) ![c](d) `e` *f* | $(g) &amp; www.h.org\n# i\n---\n```"
    keys = {"general.name": name, "general.license": name, "general.tags": [name, "---"]}
    keys["general.license.link"] = "javascript:alert(1)"
    keys["general.source.repo_url"] = "https://huggingface.co/a/b) [x](y"
    (sample / "LICENSE").symlink_to(sample / "config.json")
    result = ggtools.release(sample, hub, "q8_0", set=keys)
    card = ModelCard((hub / "README.md").read_text("utf-8"))
    flat = " ".join(name.split())
    assert (card.data.license, card.data.tags) == (flat, ["gguf", flat, "---"])
    assert not card.data.license_link and not card.data.base_model
    heading = MarkdownIt().parse(card.text)[1]
    assert [(each.type, each.content) for each in heading.children] == [("text", f"{flat} GGUF")]
    validate_repo_id(shlex.split(result.upload_command)[2])
    assert "$" not in result.upload_command and "LICENSE" not in visible(hub)


def test_a_fine_tunes_card_names_its_base(cached, hub, tmp_path):
    result = ggtools.release(save_adapter(tmp_path / "pirate", cached), hub, "q8_0")
    data = ModelCard((hub / "README.md").read_text("utf-8")).data
    assert (data.base_model, data.base_model_relation) == (["owner/Mini-1M"], "finetune")
    assert result.upload_command.startswith("hf upload Pirate-1M-GGUF ")
    assert "Pirate-1M-Q8_0.gguf" in repr(result) and len(repr(result)) < 1000


def test_bad_input_leaves_nothing(sample, hub):
    for options, words in (
        (["--repo", "a b"], "OWNER/NAME"),
        (["--quant", "q9"], "q9"),
        (["--calibrate", "none"], "quick or best"),
        (["--tokens", "0"], "at least 1"),
        (["--test-text", hub / "absent"], "absent"),
    ):
        assert_refused(cli("release", sample, hub, *options), words)
    assert_refused(cli("release", sample, sample, "--force"), "of its own")
    set_value(sample, np.nan)
    assert_refused(cli("release", sample, hub), "NaN")
    assert not hub.exists()
    (hub / ".ggtools").mkdir(parents=True)
    with filelock.FileLock(hub / ".ggtools" / "lock"):
        assert_refused(cli("release", MINI, hub), "another run")
