"""`ggtools calibrate`."""

from pathlib import Path

from ggtools.arguments import public
from ggtools.calibration.inputs import BATCH_TOKENS
from ggtools.conversion.calibrator import Calibrator
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.ops.sources import open_model
from ggtools.parallel import Progress, thread_count
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.targets import check_targets
from ggtools.pipeline.written import Written, file_path, write_all
from ggtools.source.purpose import assumption

DEFAULT_TOKENS = 4096


@public
def calibrate(
    source: StrPath,
    output: StrPath,
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    lora: StrPath | None = None,
    family: str | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Save an importance matrix in llama.cpp's format, for `convert` or llama-quantize.

    Args:
        source: A model folder, a hub id or a GGUF file.
        output: The file to write, in llama.cpp's GGUF form.
        text: A text file to run, in place of the built-in text.
        tokens: How many tokens to run: by default 4,096.
        lora: A PEFT adapter to merge into the source first: a folder or a hub id.
        family: A known `model_type` to take the source as, if it is a renamed copy of that.
        force: Replace outputs that exist. An input is never replaced.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        The `paths` that were written, their `size` in bytes, and `notes`.

    Example:
        >>> saved = ggtools.calibrate("samples/mini-llama", "imatrix.gguf", tokens=512)
        >>> ggtools.read_key(saved.paths[0], "general.type")
        'imatrix'
    """
    tokens = DEFAULT_TOKENS if tokens is None else tokens
    if tokens < 1:
        raise GGToolsError(f"tokens must be at least 1, not {tokens}")
    path = file_path(output, "gguf")
    opened = open_model(source, lora=lora, family=family)
    inputs = opened.paths + ([Path(text)] if text else [])
    check_targets([path], inputs, force)
    calibrator = Calibrator(opened.gguf, text, thread_count(threads), progress)
    calibrator.announce(min(tokens, BATCH_TOKENS), with_feedback=False)
    ids = calibrator.ids(tokens)
    matrix = calibrator.matrix(path, calibrator.importance(ids), ids)
    notes = assumption(opened.source.config) if opened.source else []
    return write_all([matrix], inputs, force, Workers(threads), notes)
