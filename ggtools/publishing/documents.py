"""The files of a release that are not GGUF: the card, the plot, the licence and the checksums."""

import re
from collections.abc import Mapping, Sequence

from ggtools.checks import plot
from ggtools.errors import GGToolsError
from ggtools.formats.authorship import repository_of
from ggtools.formats.folder import Folder, LocalFolder
from ggtools.publishing.quality import ReleasedFile
from ggtools.source.loading import Source

_LICENSE = re.compile(r"(licen[cs]e|notice|use_policy)(\.txt|\.md)?", re.IGNORECASE)


def _is_outside(folder: Folder, name: str) -> bool:
    """A link in someone's repository could name any file of this machine. The cache's are sound."""
    is_link = isinstance(folder, LocalFolder) and (folder.path / name).is_symlink()
    return is_link and not repository_of(folder)


def license_files(source: Source | None, notes: list[str]) -> dict[str, bytes]:
    """Many licences must be passed on with the weights. The base's come before an adapter's."""
    found: dict[str, bytes] = {}
    for folder in filter(None, (source.folder, source.adapter) if source else ()):
        for name in filter(_LICENSE.fullmatch, folder.names):
            try:
                if _is_outside(folder, name):
                    raise GGToolsError("it is a link")
                content = folder.open(name).content()
            except GGToolsError as error:
                notes.append(f"{name} in {folder} is not copied: {error}")
                continue
            if found.setdefault(name, content) != content:
                found[f"ADAPTER-{name}"] = content
    return found


def picture(files: Sequence[ReleasedFile]) -> bytes | None:
    """None without matplotlib, or without two language models to compare."""
    points = [
        (file.quant.upper(), file.size, file.quality.agreement)
        for file in files
        if file.quality.agreement
    ]
    return plot.draw(points, "png") if len(points) > 1 and plot.is_possible() else None


def checksums(digests: Mapping[str, str]) -> bytes:
    """As sha256sum writes them."""
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()
