"""Tells what a file holds, and puts together the checks that apply to that."""

from collections.abc import Callable
from typing import TypeVar

from ggtools.checks.alone import chat, loader
from ggtools.checks.alone.names import ENCODERS
from ggtools.checks.alone.perplexity import check_perplexity
from ggtools.checks.alone.report import Checkup, Examination
from ggtools.checks.alone.values import check_values
from ggtools.checks.fixes import Fixes
from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header, UnloadableError
from ggtools.formats.projector import is_projector
from ggtools.model.network import Model
from ggtools.model.run import computing
from ggtools.parallel import Progress
from ggtools.tokenizer.runtime import RuntimeTokenizer

_T = TypeVar("_T")

LANGUAGE_MODEL = "language model"
_VOCABULARY = "vocabulary"
_EMBEDDER = "embedder or reranker"
_KINDS = {"adapter": "adapter", "imatrix": "importance matrix"}
_CONTROL_VECTOR = "controlvector"  # The architecture that tools/cvector-generator writes.


def kind_of(file: Checkpoint) -> str:
    architecture = str(file.get("general.architecture"))
    if is_projector(file):
        return "projector"
    if architecture == _CONTROL_VECTOR:
        return "control vector"
    if kind := _KINDS.get(str(file.get("general.type"))):
        return kind
    if not file.tensors:
        return _VOCABULARY
    pools = file.get(f"{architecture}.pooling_type") or architecture in ENCODERS
    return _EMBEDDER if pools else LANGUAGE_MODEL


class _Steps:
    """Each goes on as far as it can, so that one fault does not hide another."""

    def __init__(self, file: Checkpoint, exam: Examination) -> None:
        self.file = file
        self.exam = exam
        self.kind = kind_of(file)
        self.model: Model | None = None
        self.tokenizer: RuntimeTokenizer | None = None
        self.chat: chat.Chat | None = None

    def _attempt(self, step: Callable[[Header, Examination], _T]) -> _T | None:
        try:
            return step(Header(self.file), self.exam)
        except UnloadableError as error:
            loader.refuse(self.file, error, self.exam)
            return None

    def _check_text_model(self) -> None:
        exam = self.exam
        network = self._attempt(loader.load_network) if self.kind != _VOCABULARY else None
        self.model = network if isinstance(network, Model) else None
        if network and not self.model:
            self.kind = _EMBEDDER
        faults = len(exam.faults)
        tokenizer = self.tokenizer = self._attempt(loader.load_tokenizer)
        if tokenizer and self.kind == LANGUAGE_MODEL:
            chat.check_ends(tokenizer, exam)
        if tokenizer and self.model:
            chat.check_open_prompts(tokenizer, exam)
        if tokenizer and len(exam.faults) == faults:
            exam.passed.append("the tokenizer")
        if self.kind == _EMBEDDER:
            exam.unchecked.append("what it computes, as it has no perplexity; `verify` tells")
        elif self.kind == LANGUAGE_MODEL or (tokenizer and tokenizer.chat):
            self.chat = self._attempt(lambda header, _: chat.check_chat(header, tokenizer, exam))

    def check_headers(self) -> None:
        loader.check_container(self.file, self.exam)
        if self.kind == "projector":
            self._attempt(lambda _, exam: loader.load_projector(self.file, exam))
        elif self.kind == "adapter":
            self._attempt(loader.load_adapter)
        elif self.kind in (LANGUAGE_MODEL, _EMBEDDER, _VOCABULARY):
            self._check_text_model()
        else:
            self.exam.unchecked.append("its keys, and whether it fits a model")

    def check_weights(self, threads: int, progress: Progress | None) -> None:
        exam = self.exam
        if not self.file.tensors:
            exam.notes.append("the file has no weights, so it serves only to tokenize")
            return
        is_finite = check_values(self.file, exam, threads, progress)
        if self.kind != LANGUAGE_MODEL or exam.skips_perplexity:
            return
        if not (self.model and self.tokenizer and is_finite):
            exam.unchecked.append("perplexity, as the model cannot be run on text")
            return
        try:
            self.tokenizer.model.check_known()
        except GGToolsError:
            name = self.tokenizer.model.pre
            exam.unchecked.append(f"perplexity, as ggtools does not run the pre-tokenizer {name!r}")
            return
        check_perplexity(self.model, self.tokenizer, self.chat, exam, threads, progress)


def header_faults(file: Checkpoint) -> list[str]:
    """What `examine` finds without reading a weight."""
    exam = Examination(Fixes(file.name))
    _Steps(file, exam).check_headers()
    return exam.faults


def examine(
    file: Checkpoint, exam: Examination, threads: int, progress: Progress | None
) -> Checkup:
    steps = _Steps(file, exam)
    with computing():
        steps.check_headers()
        steps.check_weights(threads, progress)
    return exam.result(steps.kind)
