"""Plans the projector that goes with a conversion's text files, if the model sees images."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ggtools.conversion.identity import identified
from ggtools.conversion.job import Job
from ggtools.conversion.options import Destination
from ggtools.dtypes import BF16, DTYPES, F16, F32, FLOATS, DType
from ggtools.errors import GGToolsError, listing
from ggtools.formats.authorship import is_authorship
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.folder import Folder
from ggtools.formats.own_keys import VISION_KEY
from ggtools.formats.projector import ARCHITECTURE, TYPES
from ggtools.parallel import for_each
from ggtools.quant.codec import ROUNDS_TO_INFINITY, largest_magnitude
from ggtools.quant.mixes import find_mix, fitting
from ggtools.source import lora
from ggtools.source.loading import Source, left_out_note
from ggtools.tensors import Tensor

if TYPE_CHECKING:
    from ggtools.families.common.vision.config import VisionSource
    from ggtools.families.common.vision.convert import ProjectorConverter

_NOT_KEPT = ("text_config", "audio_config", "quantization_config", "auto_map", "name_or_path")


def _is_matrix(name: str, tensor: Tensor) -> bool:
    """The rest, which are small, must be F32 or are best so."""
    return len(tensor.shape) == 2 and "position_embd" not in name


def _types(model: Checkpoint, wanted: DType, unquantized: Collection[str]) -> dict[str, DType]:
    plain = F16 if wanted == F16 or wanted.quantized else F32

    def type_of(name: str, tensor: Tensor) -> DType:
        if not _is_matrix(name, tensor):
            return F32
        return plain if name in unquantized else fitting(wanted, tensor.columns)

    return {name: type_of(name, tensor) for name, tensor in model.tensors.items()}


def _peak(tensor: Tensor) -> float:
    def of_chunk(start: int, stop: int) -> float:
        if tensor.dtype in FLOATS:
            return largest_magnitude(tensor.read(start, stop), tensor.dtype)
        return largest_magnitude(tensor.values(start, stop).view(np.uint8), F32)

    return float(np.max([of_chunk(*rows) for rows in tensor.chunks()]))


def _overflowing(job: Job, threads: int) -> list[str]:
    """The tensors that F16 cannot hold. Bad values are found now, while the text can go on."""
    peaks: dict[str, float] = {}
    tensors = job.model.tensors

    def measure(name: str) -> None:
        peaks[name] = _peak(tensors[name])

    for_each(measure, tensors, threads)
    if bad := [name for name in tensors if not np.isfinite(peaks[name])]:
        raise GGToolsError(f"{listing(bad)} would hold NaN or Inf values")
    if blank := [n for n, tensor in tensors.items() if _is_matrix(n, tensor) and not peaks[n]]:
        raise GGToolsError(f"{listing(blank)} would be all zeros")
    limit = ROUNDS_TO_INFINITY[F16]
    return [name for name in tensors if job.types[name] == F16 and peaks[name] >= limit]


def _public(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without keys such as _name_or_path, which may hold the user's paths."""
    return {
        key: _public(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not key.startswith("_") and key not in _NOT_KEPT
    }


def _metadata(blueprint: "ProjectorConverter", title: str) -> Metadata:
    kept = {
        "text_type": blueprint.config.model_type,
        "config": _public(blueprint.config.outer.values),
        "image_processor": _public(blueprint.vision.stated_processor.values),
    }
    general: Metadata = {
        "general.architecture": ARCHITECTURE,
        "general.type": "mmproj",
        "general.name": title,
    }
    own: Metadata = {VISION_KEY: json.dumps(kept, separators=(",", ":"), sort_keys=True)}
    return general | blueprint.keys | own


def projector_job(
    blueprint: "ProjectorConverter",
    tensors: dict[str, Tensor],
    folder: Folder,
    kind: str,
    path: Path,
    adapter: Folder | None = None,
) -> Job:
    """`tensors` are the file's, and `kind` is one of TYPES."""
    model = Checkpoint(folder.title, "gguf", _metadata(blueprint, folder.title), tensors)
    model = identified(model, folder, adapter, is_whole=False)
    mix = find_mix(kind)
    types = _types(model, DTYPES[mix.base], blueprint.unquantized)
    return Job(model=model, path=path, mix=mix, types=types, fallbacks={})


def _correct_left_out(notes: list[str], vision: "VisionSource") -> None:
    """The source's note on what is left out counts the parts that the projector now holds."""
    notes[:] = [note for note in notes if note != left_out_note(vision.stored_parts)]
    if rest := [part for part in vision.stored_parts if part not in vision.config.parts]:
        notes.append(f"only text and images are converted; left out: {', '.join(rest)}")


def _account_for_adapter(source: Source, notes: list[str]) -> None:
    """Where no projector is written, what an adapter taught the image encoder is in no file."""
    if source.adapter is None or source.config.wrapper is None:
        return
    if not (parts := lora.other_parts_trained(source.adapter, source.config)):
        return
    lost = f"its changes to {listing(parts)} go only into a projector, and none is written"
    if all(tensor is source.base_tensors.get(name) for name, tensor in source.tensors.items()):
        cause = "".join(f"; {note}" for note in notes if note.startswith("no projector"))
        raise GGToolsError(f"the adapter changes nothing in the text model: {lost}{cause}")
    notes.append(f"the adapter is merged into the text model; {lost}")


class ProjectorRequest:
    """`convert`'s `mmproj`: True for a projector where one can be made, or a type to demand one."""

    def __init__(self, mmproj: bool | str) -> None:
        self.is_wanted = mmproj is not False
        self.is_demanded = isinstance(mmproj, str)
        self.type = mmproj.strip().lower() if isinstance(mmproj, str) else TYPES[0]
        if self.type not in TYPES:
            raise GGToolsError(f"unknown projector type {mmproj!r}; choose from {', '.join(TYPES)}")

    def jobs(
        self, text: Job, destination: Destination, notes: list[str], threads: int, dry_run: bool
    ) -> list[Job]:
        """None or one, beside `text`. A dry run reads no weights, so it sees no overflow."""
        source = text.source
        if source is None:
            if self.is_demanded:
                raise GGToolsError("--mmproj needs a model folder as the source, not a GGUF file")
            return []
        sees_images = source.config.outer.has("vision_config")
        if self.is_demanded or (self.is_wanted and sees_images):
            try:
                path = text.path.with_name(destination.projector_name(self.type))
                job = self._job(source, path, notes, threads, dry_run)
                shared = {k: value for k, value in text.overrides.items() if is_authorship(k)}
                return [replace(job, overrides=shared)]
            except GGToolsError as error:
                if self.is_demanded:
                    raise
                notes.append(f"no projector was written, so the file takes no images: {error}")
        _account_for_adapter(source, notes)
        return []

    def _job(
        self, source: Source, path: Path, notes: list[str], threads: int, dry_run: bool
    ) -> Job:
        # Most models see no images.
        from ggtools.families.common.vision.config import load_vision
        from ggtools.families.common.vision.convert import projector_blueprint

        vision = load_vision(source)
        blueprint = projector_blueprint(vision.config)
        tensors = blueprint.assemble(vision.tensors)
        job = projector_job(blueprint, tensors, source.folder, self.type, path, source.adapter)
        job = replace(job, source=source)
        if not dry_run and (large := _overflowing(job, threads)):
            wider = {name: F32 if name in blueprint.unquantized else BF16 for name in large}
            job = replace(job, types={**job.types, **wider})
            notes.append(f"F16 cannot hold the projector's {listing(large)}; a wider type does")
        _correct_left_out(notes, vision)
        notes += blueprint.notes
        return job
