"""Files as llama.cpp's converter writes them."""

import ggtools
from tests.embedders.support import hub_embedder
from tests.support import oracles


def without_pooling(folder, out):
    model = ggtools.open(ggtools.convert(folder, out).files[0].path)
    kept = {key: value for key, value in model.metadata.items() if "pooling" not in key}
    ggtools.save(path := out.with_name("unpooled.gguf"), model.tensors, kept)
    return path


def test_its_embedder_passes_and_exports(out):
    folder = hub_embedder("sentence-transformers/all-MiniLM-L6-v2", "vocab.txt")
    oracles.their_conversion(folder, out, "f16")
    assert ggtools.verify(folder, out).ok
    ggtools.export(out, back := out.with_name("back"))
    assert ggtools.verify(back, out).ok


def test_its_cross_encoder_lacks_the_pooler(out):
    folder = hub_embedder("cross-encoder/ms-marco-MiniLM-L6-v2", "vocab.txt")
    oracles.their_conversion(folder, out, "f16")
    assert "steps after pooling" in " ".join(ggtools.verify(folder, out).faults)


def test_a_head_without_a_pooling_is_run_as_with_rerank(made, out):
    path = without_pooling(made("xlm-roberta-scores"), out)
    assert ggtools.verify(made("xlm-roberta-scores"), path).ok
    ggtools.export(path, back := out.with_name("back"))
    assert ggtools.verify(back, path).scores.max_difference < 1e-3


def test_no_pooling_is_a_fault_only_if_the_folder_names_one(copied, out):
    folder = copied("bert")
    path = without_pooling(folder, out)
    assert "pooling is mean in the source but none" in ggtools.verify(folder, path).faults[0]
    (folder / "modules.json").unlink()
    report = ggtools.verify(folder, path)
    assert report.ok
    assert report.vectors.cosine > 0.9999
    assert "--pooling mean" in " ".join(report.limits)
