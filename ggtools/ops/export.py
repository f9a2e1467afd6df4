"""`ggtools export`."""

from ggtools.arguments import public
from ggtools.conversion.restore import plan_folder
from ggtools.dtypes import DTYPES, FLOATS
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.header import Header
from ggtools.formats.locate import local_paths, open_gguf
from ggtools.formats.projector import open_projector, refuse_projector, unused_projector
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.written import Written, folder_path, write_all


@public
def export(
    source: StrPath,
    folder: StrPath,
    dtype: str | None = None,
    *,
    mmproj: StrPath | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Turn a GGUF file, from any converter, into a folder that transformers loads.

    Args:
        source: A GGUF file of a supported family.
        folder: The folder to write.
        dtype: "f32", "f16" or "bf16". Without it, float tensors keep their type and quantized ones
            become BF16.
        mmproj: The projector that `convert` wrote with `source`, to export the whole model.
        force: Replace outputs that exist. An input is never replaced.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        The `paths` that were written, their `size` in bytes, and `notes`.

    Example:
        >>> written = ggtools.export("mini.gguf", "back")
        >>> ggtools.read_key("back", "model_type")
        'llama'
    """
    folder = folder_path(folder)
    forced = DTYPES.get((dtype or "").upper())
    if dtype is not None and forced not in FLOATS:
        raise GGToolsError(f"unknown dtype {dtype!r}; choose from f32, f16, bf16")
    header = Header(open_gguf(source))
    refuse_projector(header.checkpoint, "export that, and pass this with --mmproj")
    projector = None if mmproj is None else open_projector(mmproj)
    outputs, notes = plan_folder(header, folder, forced, projector)
    inputs = local_paths(header.checkpoint)
    if projector:
        inputs += local_paths(projector)
    else:
        notes += unused_projector(source)
    return write_all(outputs, inputs, force, Workers(threads, progress=progress), notes, folder)
