"""`ggtools export`."""

from pathlib import Path

from ggtools.arguments import public
from ggtools.dtypes import DTYPES, FLOATS, DType
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.formats.folder import SINGLE, Folder
from ggtools.formats.header import Header
from ggtools.formats.locate import local_paths, locate, read_single_model
from ggtools.formats.projector import open_projector, refuse_projector, unused_projector
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Output, lay_out_parts, oversized
from ggtools.pipeline.written import Written, folder_path, write_all
from ggtools.source import trained
from ggtools.units import parse_size

_SHARD_BYTES = 5 * 10**9


def _from_gguf(
    file: LocalFile, mmproj: StrPath | None, folder: Path, forced: DType | None, notes: list[str]
) -> tuple[list[Output], list[Path]]:
    from ggtools.conversion.restore import plan_folder

    header = Header(read_single_model(file))
    refuse_projector(header.checkpoint, "export that, and pass this with --mmproj")
    projector = None if mmproj is None else open_projector(mmproj)
    outputs, remarks = plan_folder(header, folder, forced, projector)
    notes += remarks
    inputs = local_paths(header.checkpoint)
    if projector:
        inputs += local_paths(projector)
    else:
        notes += unused_projector(file.name)
    return outputs, inputs


def _from_folder(
    source: Folder, lora: StrPath | None, folder: Path, forced: DType | None, notes: list[str]
) -> tuple[list[Output], list[Path]]:
    from ggtools.conversion.recast import plan_copy

    model, adapter = trained.model_and_adapter(source, False, notes)
    if lora is not None:
        if adapter is not None:
            raise GGToolsError(f"{adapter} is an adapter, so it cannot be the base of {lora}")
        place = locate(lora)
        if not isinstance(place, Folder):
            raise GGToolsError(f"{lora} is a file; export merges an adapter's folder")
        adapter = trained.chosen_checkpoint(place, notes)
    return plan_copy(model, adapter, folder, forced, notes)


def _in_shards(outputs: list[Output], weights: Path, limit: int, notes: list[str]) -> list[Output]:
    whole = next(output for output in outputs if output.path == weights)
    if whole.size <= limit:
        return outputs
    shards = lay_out_parts(weights, "safetensors", whole.metadata, whole.entries, limit)
    notes += oversized(shards, limit)
    return [output for output in outputs if output is not whole] + shards


@public
def export(
    source: StrPath,
    folder: StrPath,
    dtype: str | None = None,
    *,
    lora: StrPath | None = None,
    base: StrPath | None = None,
    mmproj: StrPath | None = None,
    split_size: int | str | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Write a folder that transformers loads: from a GGUF file, or from a folder, cast or merged.

    Args:
        source: A GGUF file of a supported family, from any converter. Or a model folder of any
            type, an adapter, a training run's folder or a hub id.
        folder: The folder to write.
        dtype: "f32", "f16" or "bf16". Without it, float tensors keep their type, and quantized ones
            take that of the rest, or BF16.
        lora: An adapter to merge into a folder: a folder or a hub id.
        base: The base model, if `source` is an adapter that names another, or none.
        mmproj: The projector that `convert` wrote with `source`, to export the whole model.
        split_size: The largest shard. By default "5GB" from a folder; a GGUF file gives one file.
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
    limit = None if split_size is None else parse_size(split_size)
    source, lora = trained.base_and_adapter(source, lora, base)
    place = locate(source)
    notes: list[str] = []
    if isinstance(place, Folder):
        if mmproj is not None:
            raise GGToolsError(f"{place} is a folder; --mmproj goes with a GGUF file")
        outputs, inputs = _from_folder(place, lora, folder, forced, notes)
        limit = limit or _SHARD_BYTES
    elif lora is not None:
        raise GGToolsError(f"{place} is a file; --lora needs the model's folder")
    else:
        outputs, inputs = _from_gguf(place, mmproj, folder, forced, notes)
    if limit is not None:
        outputs = _in_shards(outputs, folder / SINGLE, limit, notes)
    return write_all(outputs, inputs, force, Workers(threads, progress=progress), notes, folder)
