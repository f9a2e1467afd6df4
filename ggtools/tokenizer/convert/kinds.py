"""Each kind's conversion, both ways. A kind is imported only if it is needed."""

from ggtools.tokenizer.common.convert import Reader, Writer
from ggtools.tokenizer.common.kinds import modules_of_kinds
from ggtools.tokenizer.common.source import Pieces


def writer_of(pieces: Pieces) -> Writer:
    writer: Writer = next(modules_of_kinds("convert", [pieces.kind])).write
    return writer


def reader_of(model: str) -> Reader | None:
    """By tokenizer.ggml.model."""
    readers = (module.READERS for module in modules_of_kinds("convert"))
    return next((each[model] for each in readers if model in each), None)
