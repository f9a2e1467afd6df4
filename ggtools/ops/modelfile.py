"""`ggtools modelfile`: an Ollama Modelfile whose prompt equals the model's own."""

from dataclasses import dataclass, replace

from ggtools.arguments import public
from ggtools.display import reprs
from ggtools.errors import GGToolsError, listing
from ggtools.files import StrPath
from ggtools.formats.header import Header
from ggtools.formats.key_types import POOLING_TYPES
from ggtools.formats.locate import local_paths, open_gguf
from ggtools.formats.ollama import lines
from ggtools.formats.ollama.prompting import NEEDED_VERSION, Prompting, choose_prompting
from ggtools.formats.ollama.samples import OwnTemplate
from ggtools.formats.projector import open_projector, refuse_projector, unused_projector
from ggtools.formats.tokens import SUPPRESSED, template_key
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Output
from ggtools.pipeline.written import file_path, write_all
from ggtools.tokenizer.runtime import RuntimeTokenizer, has_tokenizer


@dataclass(frozen=True)
class Modelfile:
    text: str
    system: str | None
    stops: tuple[str, ...]
    notes: tuple[str, ...]

    __repr__ = reprs.modelfile


def _own_template(header: Header, tokenizer: RuntimeTokenizer) -> OwnTemplate | None:
    default = tokenizer.chat
    if default is None:
        return None
    key = template_key("tool_use")
    tool_use = replace(default, text=header.text(key)) if key in header else None
    return OwnTemplate(default, tool_use, default.bos if tokenizer.before else "")


def _lost_settings(tokenizer: RuntimeTokenizer) -> list[str]:
    names = [name for name in tokenizer.sampling if name not in lines.PARAMETERS]
    lost = [f"general.sampling.{name}" for name in names]
    if tokenizer.suppressed:
        lost.append(SUPPRESSED)
    return lost


def _stops(header: Header, tokenizer: RuntimeTokenizer) -> tuple[str, ...]:
    listed = header.items("tokenizer.ggml.eos_token_ids", "INT32", "UINT32", default=[])
    ids = sorted(tokenizer.stops | set(listed))
    texts = [tokenizer.decode([index]) for index in ids if 0 <= index < len(tokenizer.texts)]
    return tuple(text for text in texts if text.strip() and lines.fits_on_a_line(text))


@public
def modelfile(
    model: StrPath,
    output: StrPath | None = None,
    *,
    mmproj: StrPath | None = None,
    force: bool = False,
) -> Modelfile:
    """Describe a GGUF file to Ollama, so that it gives the model's own prompt.

    Tools and thinking are kept, or a note says which Ollama has them.

    Args:
        model: A GGUF file, or the first part of a split one.
        output: Where to save the Modelfile. Without it, nothing is written.
        mmproj: The projector that goes with `model`, so that it takes images.
        force: Replace outputs that exist. An input is never replaced.

    Returns:
        The Modelfile's `text`, its default `system` prompt, its `stops`, and `notes` on what Ollama
        will do differently.

    Example:
        >>> result = ggtools.modelfile("mini.gguf", "Modelfile")
        >>> result.text.startswith("FROM ")
        True
    """
    target = None if output is None else file_path(output)
    header = Header(open_gguf(model))
    refuse_projector(header.checkpoint, "name that, and pass this with --mmproj")
    if not has_tokenizer(header):
        raise GGToolsError(f"{model} has no tokenizer, so Ollama cannot run it")
    pooling = header.count("pooling_type", 0)
    if pooling == POOLING_TYPES.index("rank"):
        raise GGToolsError(f"{model} is a reranker or a classifier, which Ollama cannot serve")

    notes: list[str] = []
    paths = local_paths(header.checkpoint)
    is_split = len(paths) > 1
    if is_split:
        notes.append(
            "a split file needs Ollama 0.30 or later; for an older one, `ggtools merge` it"
        )
    if mmproj is None:
        notes += unused_projector(model)
    else:
        paths += local_paths(open_projector(mmproj))
    tokenizer = RuntimeTokenizer(header)
    if pooling:
        prompting = Prompting([lines.BARE_TEMPLATE])
    else:
        prompting = choose_prompting(_own_template(header, tokenizer), header.architecture)
    notes += prompting.notes
    stops = () if pooling else _stops(header, tokenizer)
    if tokenizer.model.strip_accents:
        notes.append("Ollama keeps the accents that this model strips, so remove them from texts")
    if lost := _lost_settings(tokenizer):
        notes.append(f"a Modelfile has no parameter for {listing(lost)}")

    written = [lines.from_line(str(path)) for path in paths]
    if is_split or prompting.needs_jinja:
        written.append(f"REQUIRES {NEEDED_VERSION}")
    written += prompting.lines + lines.parameter_lines(tokenizer.sampling, stops)
    text = "\n".join(written) + "\n"
    if target:
        write_all([Output.of_text(target, text)], paths, force, Workers(1))
    return Modelfile(text, prompting.system, stops, tuple(notes))
