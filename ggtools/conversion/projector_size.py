"""The size of a model's projector, from its settings alone or from its file."""

from dataclasses import dataclass
from pathlib import Path

from ggtools.conversion.projector import projector_job
from ggtools.dtypes import F32
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.folder import Folder
from ggtools.formats.projector import TYPES, open_projector, projector_beside
from ggtools.source.config import Config
from ggtools.tensors import Placeholder, Tensor


@dataclass(frozen=True)
class ProjectorSize:
    parameters: int
    file_sizes: dict[str, int]
    """By --mmproj's type or, for a file that exists, by its name."""


def size_from_settings(config: Config, folder: Folder) -> ProjectorSize | None:
    """None if `convert` would write no projector."""
    if not config.outer.has("vision_config"):
        return None
    # Most models see no images.
    from ggtools.families.common.vision.config import read_processor, vision_family
    from ggtools.families.common.vision.convert import projector_blueprint

    try:
        settings = vision_family(config)(config, read_processor([folder]), [folder])
        blueprint = projector_blueprint(settings)
    except GGToolsError:
        return None
    tensors: dict[str, Tensor] = {r.target: Placeholder(r.shape, F32) for r in blueprint.rules}
    jobs = {kind: projector_job(blueprint, tensors, folder, kind, Path()) for kind in TYPES}
    parameters = sum(tensor.count for tensor in tensors.values())
    return ProjectorSize(parameters, {kind: job.size for kind, job in jobs.items()})


def size_beside(text: StrPath) -> ProjectorSize | None:
    if (path := projector_beside(text)) is None:
        return None
    return ProjectorSize(open_projector(path).parameters, {path.name: path.stat().st_size})
