"""A release's README.md. Text from the model goes through `_escaped`, or is YAML's to quote."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

import yaml

import ggtools
from ggtools.conversion.options import DEFAULT_MIX
from ggtools.display.figures import quality_cells
from ggtools.formats.authorship import HUB, one_line
from ggtools.publishing.lineage import Lineage
from ggtools.publishing.quality import ReleasedFile
from ggtools.units import format_size

PLOT = "quality.png"
SUMS = "SHA256SUMS"
_MARKUP = re.compile(r"[\\`*_{}\[\]<>()#!|~&$:@]|(?<=www)\.", re.IGNORECASE)
_RELATIONS = {"quantized": "from", "finetune": "a fine-tune of", "merge": "a merge of"}


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _link(name: str, target: str | None = None) -> str:
    return f"[{_escaped(name)}]({target or quote(name)})"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


@dataclass(frozen=True, kw_only=True)
class Card:
    lineage: Lineage
    files: Sequence[ReleasedFile]
    matrix: str | None
    matrix_tokens: int
    others: Sequence[str]
    """The names of the plot and the licence's files, where there are any."""
    calibration_text: str | None
    test_text: str | None
    """The name of the user's file. None is the built-in text."""
    is_best: bool
    repository: str

    @property
    def _models(self) -> list[ReleasedFile]:
        models = (file for file in self.files if not file.is_projector)
        return sorted(models, key=lambda file: -file.size)

    @property
    def _projector(self) -> ReleasedFile | None:
        return next((file for file in self.files if file.is_projector), None)

    @property
    def _task(self) -> str:
        quality = self.files[0].quality
        if quality.vectors:
            return "feature-extraction"
        if quality.scores:
            return "text-ranking"
        return "image-text-to-text" if self._projector else "text-generation"

    def _front_matter(self) -> str:
        fields = self.lineage.front_matter(self._task, self.others)
        text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=math.inf)
        return f"---\n{text}---"

    def _introduction(self) -> list[str]:
        name = _escaped(self.lineage.text("name")) or "This model"
        parents, relation = self.lineage.parents
        links = ", ".join(_link(parent, HUB + parent) for parent in parents)
        origin = f", {_RELATIONS[relation]} {links}," if parents else ""
        return [
            f"# {name} GGUF",
            f"GGUF files of {name}{origin} for llama.cpp and the programs that are built on it. "
            f"ggtools {ggtools.__version__} made them, and verified each against the source's "
            "weights, settings and tokenizer.",
        ]

    def _table(self) -> str:
        titles = ["file", "type", "size", *quality_cells(self.files[0].quality)]
        rows = [_row(titles), _row(["---", "---", *("---:" for _ in titles[2:])])]
        for file in self._models:
            parts = f" in {len(file.paths)} parts" if len(file.paths) > 1 else ""
            cells = [
                _link(file.path.name),
                f"`{file.quant.upper()}`",
                format_size(file.size) + parts,
            ]
            rows.append(_row([*cells, *quality_cells(file.quality).values()]))
        return "\n".join(rows)

    def _method(self) -> str:
        quality = self.files[0].quality
        text = _escaped(self.test_text) if self.test_text else "ggtools' built-in test text"
        if agreement := quality.agreement:
            return (
                f"Quality was measured on {agreement.tokens:,} tokens of {text}, beside the source "
                "model. KL divergence is how far a file's predictions are from the source's, with "
                "its standard error: 0 is the same, and lower is better. On a CPU, llama.cpp also "
                "rounds activations to 8 bits. The figures rank these files; on another text they "
                "would differ."
            )
        similarity = quality.vectors or quality.scores
        assert similarity
        return (
            f"Quality was measured on {similarity.texts:,} passages of {text}, beside the source."
        )

    def _companions(self) -> str:
        lines = []
        if projector := self._projector:
            size = format_size(projector.size)
            lines.append(f"{_link(projector.path.name)} ({size}) lets any of them see images.")
        if self.matrix:
            text = _escaped(self.calibration_text or "ggtools' built-in calibration text")
            use = (
                "The files were calibrated on more of that text, and rounded with error feedback."
                if self.is_best
                else "The same measurements guided the rounding of these files."
            )
            lines.append(
                f"{_link(self.matrix)} is an importance matrix for llama-quantize, from "
                f"{self.matrix_tokens:,} tokens of {text}. {use}"
            )
        lines.append(f"{_link(SUMS)} checks a download: `sha256sum -c --ignore-missing {SUMS}`.")
        lines += [f"{_link(name)} is the source's." for name in self.others if name != PLOT]
        return "\n".join(f"- {line}" for line in lines)

    def _commands(self) -> list[list[str]]:
        usual = next((file for file in self._models if file.quant == DEFAULT_MIX), self._models[0])
        mode = {"feature-extraction": ["--embeddings"], "text-ranking": ["--reranking"]}
        options = mode.get(self._task, [])
        images = ["--mmproj", self._projector.path.name] if self._projector else []
        downloaded = ["llama-server", "-m", usual.path.name, *images, *options]
        if "/" not in self.repository:
            return [downloaded]
        tagged = f"{self.repository}:{usual.quant.upper()}"
        commands = [["llama-server", "-hf", tagged, *options], downloaded]
        if not options and len(usual.paths) == 1:
            commands.append(["ollama", "run", f"hf.co/{tagged}"])
        return commands

    def text(self) -> str:
        commands = "\n".join(map(shlex.join, self._commands()))
        plot = [f"![Size against KL divergence]({PLOT})"] if PLOT in self.others else []
        blocks = [
            self._front_matter(),
            *self._introduction(),
            "## Files",
            self._table(),
            self._method(),
            *plot,
            self._companions(),
            "## How to run",
            f"```sh\n{commands}\n```",
        ]
        return "\n\n".join(blocks) + "\n"
