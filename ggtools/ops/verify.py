"""`ggtools verify`."""

import math
from collections.abc import Sequence

import numpy as np

from ggtools.arguments import public
from ggtools.checks.plot import Plot
from ggtools.checks.verification import Report, verify_opened
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.parallel import Progress
from ggtools.runnable import open_runnable


@public
def rank(
    source: StrPath,
    files: Sequence[StrPath],
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    lora: StrPath | None = None,
    plot: StrPath | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Report]:
    """Verify several GGUF files, running the source once. The most faithful comes first."""
    if not files:
        raise GGToolsError("name at least one file")
    if tokens is not None and tokens < 1:
        raise GGToolsError(f"tokens must be at least 1, not {tokens}")
    inputs = [LocalFile.at(file).path for file in files]  # Fail before any download.
    picture = None if plot is None else Plot(plot, inputs, force)
    named = {str(file): file for file in files}
    reports = verify_opened(
        open_runnable(source, lora),
        named,
        text=text,
        tokens=tokens,
        threads=threads,
        progress=progress,
    )
    reports.sort(key=lambda report: (not report.ok, np.nan_to_num(report.kl, nan=math.inf)))
    if picture:
        picture.save([(r.file, r.size, r.agreement) for r in reports if r.agreement])
    return reports


@public
def verify(
    source: StrPath,
    file: StrPath,
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    lora: StrPath | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check that a GGUF file, from any converter, computes what its source does."""
    return rank(
        source, [file], text=text, tokens=tokens, lora=lora, threads=threads, progress=progress
    )[0]
