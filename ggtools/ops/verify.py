"""`ggtools verify`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ggtools.arguments import Module, Pretrained, public
from ggtools.checks.fixes import Fixes
from ggtools.checks.plot import Plot
from ggtools.checks.verification import Report, verify_opened
from ggtools.display import reprs
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.locate import locate_file, open_gguf
from ggtools.formats.projector import is_projector
from ggtools.model.pooling import Embedder
from ggtools.ops.adapters import is_adapter_file, verify_adapters
from ggtools.ops.sources import open_runnable
from ggtools.parallel import Progress
from ggtools.source.trained import base_and_adapter


def _with_fix(report: Report, mend: Fixes) -> Report:
    """A projector or an adapter is small, and is simply made again."""
    if report.ok or report.fixes:
        return report
    again = replace(mend, file=report.file).convert(open_gguf(report.file))
    return replace(report, fixes=(again,))


class _Ranking(list[Report]):
    __repr__ = reprs.ranking


@public
def rank(
    source: StrPath | Module,
    files: Sequence[StrPath],
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    lora: StrPath | None = None,
    base: StrPath | None = None,
    tokenizer: Pretrained | None = None,
    family: str | None = None,
    task: str | None = None,
    plot: StrPath | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Report]:
    """Verify several GGUF files, running the source once.

    Args:
        source: The model to compare with: a folder, a hub id or another GGUF file. Or a
            transformers or PEFT model in memory.
        files: The GGUF files to check.
        text: A text file to measure on, in sequences of 512 tokens.
        tokens: How many tokens to run: by default 64, or 2,048 of `text`.
        lora: An adapter to merge into the source first: a folder, a hub id or a LoRA GGUF.
        base: The base model, if `source` is an adapter that names another, or none.
        tokenizer: The tokenizer or processor of a model in memory, to check the file's against.
        family: A known `model_type` to take the source as, if it is a renamed copy of that.
        task: "embed" or "rerank", where the folder does not say what the model is for.
        plot: Where to draw size against KL divergence, and error by layer: PNG, SVG or PDF.
        force: Replace the plot if it exists.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        A report for each file, as `verify` gives it, the most faithful first. Projectors come
        last, and must go with every other file. They have `image_error` in place of `agreement`.

    Example:
        >>> result = ggtools.convert("samples/mini-llama", "q8_0.gguf", "q8_0")
        >>> reports = ggtools.rank("samples/mini-llama", ["mini.gguf", "q8_0.gguf"])
        >>> [report.file for report in reports]
        ['q8_0.gguf', 'mini.gguf']
    """
    if not files:
        raise GGToolsError("name at least one file")
    if tokens is not None and tokens < 1:
        raise GGToolsError(f"tokens must be at least 1, not {tokens}")
    mend = Fixes.from_source("", source, lora=lora, base=base, family=family, task=task)
    source, lora = base_and_adapter(source, lora, base, False if tokenizer is None else tokenizer)
    inputs = [locate_file(file).path for file in files]  # Fail before the source's download.
    picture = None if plot is None else Plot(plot, inputs, force)
    adapters = {str(file): file for file in files if is_adapter_file(file)}
    projectors = {str(file): file for file in files if is_projector(open_gguf(file))}
    named = {str(file): file for file in files if str(file) not in adapters | projectors}
    opened = open_runnable(source, lora, family, task=task)
    if picture and isinstance(opened.network, Embedder):
        raise GGToolsError("--plot draws KL divergence, so it needs a language model")
    how: dict[str, Any] = {"text": text, "tokens": tokens, "threads": threads, "progress": progress}
    reports = verify_adapters(opened, adapters, family, **how) if adapters else []
    reports += verify_opened(opened, named, mend=mend, **how)
    reports.sort(key=lambda report: (not report.ok, np.nan_to_num(report.error, nan=math.inf)))
    if projectors:
        from ggtools.checks.projector import verify_projectors  # Most models see no images.

        texts = list(named.values())
        reports += verify_projectors(opened.origin, projectors, texts, threads, progress)
    if picture:
        picture.save([(r.file, r.size, r.agreement) for r in reports if r.agreement])
    return _Ranking([_with_fix(report, mend) for report in reports])


@public
def verify(
    source: StrPath | Module,
    file: StrPath,
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    lora: StrPath | None = None,
    base: StrPath | None = None,
    tokenizer: Pretrained | None = None,
    family: str | None = None,
    task: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check that a GGUF file, from any converter, computes what its source does.

    Args:
        source: The model to compare with: a folder, a hub id or another GGUF file. Or a
            transformers or PEFT model in memory.
        file: The GGUF file to check.
        text: A text file to measure on, in sequences of 512 tokens.
        tokens: How many tokens to run: by default 64, or 2,048 of `text`.
        lora: An adapter to merge into the source first: a folder, a hub id or a LoRA GGUF.
        base: The base model, if `source` is an adapter that names another, or none.
        tokenizer: The tokenizer or processor of a model in memory, to check the file's against.
        family: A known `model_type` to take the source as, if it is a renamed copy of that.
        task: "embed" or "rerank", where the folder does not say what the model is for.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        A report, whether or not the file is `ok`: its `faults`, the commands that are their
        `fixes`, the `limits` that no GGUF could avoid, the `first_bad_layer`, the `proof` of its
        weights, and the measured `agreement`, whose KL divergence is also `kl`. An embedder has
        `vectors` instead, a reranker `scores`.

    Example:
        >>> report = ggtools.verify("samples/mini-llama", "mini.gguf")
        >>> report.ok, report.proof.kind
        (True, 'rounding')
    """
    return rank(
        source,
        [file],
        text=text,
        tokens=tokens,
        lora=lora,
        base=base,
        tokenizer=tokenizer,
        family=family,
        task=task,
        threads=threads,
        progress=progress,
    )[0]
