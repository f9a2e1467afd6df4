"""`ggtools calibrate`."""

from pathlib import Path

from ggtools.arguments import public
from ggtools.calibration.inputs import BATCH_TOKENS
from ggtools.conversion.calibrator import Calibrator
from ggtools.conversion.translate import open_model
from ggtools.dtypes import F32
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats import imatrix
from ggtools.parallel import Progress, thread_count
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Entry, lay_out
from ggtools.pipeline.targets import check_targets
from ggtools.pipeline.written import Written, file_path, write_all

DEFAULT_TOKENS = 4096


@public
def calibrate(
    source: StrPath,
    output: StrPath,
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    lora: StrPath | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Save an importance matrix in llama.cpp's format, for `convert` or llama-quantize."""
    tokens = DEFAULT_TOKENS if tokens is None else tokens
    if tokens < 1:
        raise GGToolsError(f"tokens must be at least 1, not {tokens}")
    path = file_path(output, "gguf")
    opened = open_model(source, lora=lora)
    inputs = opened.paths + ([Path(text)] if text else [])
    check_targets([path], inputs, force)
    calibrator = Calibrator(opened.gguf, text, thread_count(threads), progress)
    calibrator.announce(min(tokens, BATCH_TOKENS), with_feedback=False)
    ids = calibrator.ids(tokens)
    dataset = Path(text).name if text else "ggtools built-in text"
    metadata, tensors = imatrix.contents(calibrator.importance(ids), dataset, *ids.shape)
    entries = [Entry(name, tensor, F32) for name, tensor in tensors.items()]
    return write_all([lay_out(path, "gguf", metadata, entries)], inputs, force, Workers(threads))
