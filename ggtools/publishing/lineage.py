"""The front matter of a release's card: what the hub lists it under.

The fields are those of huggingface_hub's ModelCardData. They come from the files' own keys, so
--set changes both.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from ggtools.formats.authorship import HUB, REPOSITORY, one_line, repository_of
from ggtools.formats.checkpoint import Metadata, Strings
from ggtools.source.loading import Source

_OF_OTHER_FORMATS = (
    *("safetensors", "pytorch", "tf", "jax", "onnx", "openvino", "coreml", "mlx"),
    *("transformers", "transformers.js", "peft", "lora"),
)
_LINK = re.compile(r"https://[^\s<>()\\]+")


@dataclass(frozen=True)
class Lineage:
    metadata: Metadata
    source: Source | None

    def text(self, key: str) -> str:
        value = self.metadata.get(f"general.{key}")
        return one_line(value) if isinstance(value, str) else ""

    def _texts(self, key: str) -> list[str]:
        value = self.metadata.get(f"general.{key}")
        return list(map(one_line, value)) if isinstance(value, Strings) else []

    def _on_hub(self, pattern: str) -> list[str]:
        """The repositories at the addresses that these keys hold."""
        keys = (key for key in self.metadata if re.fullmatch(rf"general\.{pattern}", key))
        addresses = (self.text(key.removeprefix("general.")) for key in keys)
        names = (each.removeprefix(HUB) for each in addresses if each.startswith(HUB))
        return list(filter(REPOSITORY.fullmatch, names))

    def _own_repository(self) -> str | None:
        if stated := self._on_hub(r"source\.repo_url"):
            return stated[0]
        source = self.source
        if source is None or source.adapter is source.folder:  # A LoRA GGUF was merged.
            return None
        return repository_of(source.adapter or source.folder)

    @property
    def parents(self) -> tuple[list[str], str]:
        """The nearest models on the hub, and the hub's word for how this one comes from them."""
        if own := self._own_repository():
            return [own], "quantized"
        bases = self._on_hub(r"base_model\.\d+\.repo_url")
        return bases, "merge" if len(bases) > 1 else "finetune"

    def gaps(self) -> list[str]:
        """Notes of what the hub would miss."""
        notes = []
        if not self.text("license"):
            notes.append("the card names no licence; give one with --set general.license=NAME")
        if not self.parents[0]:
            notes.append(
                "the card names no base model; if the source is on the hub, give its address with "
                "--set general.source.repo_url=URL"
            )
        return notes

    def front_matter(self, task: str, files: Collection[str]) -> dict[str, object]:
        """`files` are the release's own, to which the licence may link."""
        parents, relation = self.parents
        licenses = self.text("license").split(",")
        link = self.text("license.link")
        tags = [tag for tag in self._texts("tags") if tag.lower() not in _OF_OTHER_FORMATS]
        fields: dict[str, object] = {
            "base_model": parents,
            "base_model_relation": parents and relation,
            "license": licenses if len(licenses) > 1 else licenses[0],
            "license_name": self.text("license.name"),
            "license_link": link if _LINK.fullmatch(link) or link in files else None,
            "language": self._texts("languages"),
            "datasets": self._on_hub(r"dataset\.\d+\.repo_url"),
            "pipeline_tag": task,
            "quantized_by": self.text("quantized_by"),
            "tags": [t for t in dict.fromkeys(["gguf", *tags]) if not t.startswith("base_model:")],
        }
        return {key: value for key, value in fields.items() if value}
