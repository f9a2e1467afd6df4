"""The tokens that tokenizer.json's post-processor puts around a text, and between two."""

from ggtools.source.settings import Settings
from ggtools.tokenizer.common.source import SourceTokenizer


def _stretches(step: Settings, key: str) -> list[list[int]]:
    """A template's ids: those before its first text, and those after each."""
    stretches: list[list[int]] = [[]]
    for item in (Settings(each, step.origin) for each in step.items(key, dict)):
        if item.has("Sequence"):
            stretches.append([])
        else:
            name = str(item.section("SpecialToken").values.get("id"))
            stretches[-1] += step.section("special_tokens").section(name).items("ids", int)
    return stretches


def _read_template(tokenizer: SourceTokenizer, step: Settings) -> None:
    before, *rest = _stretches(step, "single")
    tokenizer.before += before
    tokenizer.after += [index for stretch in rest for index in stretch]
    tokenizer.between += [index for stretch in _stretches(step, "pair")[1:2] for index in stretch]
    texts = (Settings(each, step.origin).section("Sequence") for each in step.items("pair", dict))
    tokenizer.types_second_text = any(text.values.get("type_id") for text in texts)


def _marker(step: Settings, key: str) -> int:
    index = step.items(key, (str, int), 2)[1]
    if not isinstance(index, int):
        raise step.error(key, "but must be a token and its id")
    return index


def read_post_processors(tokenizer: SourceTokenizer) -> None:
    for values in tokenizer.pieces.post_processors or []:
        step = Settings(values, "tokenizer.json, in post_processor")
        kind = step.word("type")
        if kind == "templateprocessing":
            _read_template(tokenizer, step)
        elif kind in ("bertprocessing", "robertaprocessing"):
            separator = _marker(step, "sep")
            tokenizer.before.append(_marker(step, "cls"))
            tokenizer.after.append(separator)
            tokenizer.types_second_text = kind == "bertprocessing"
            tokenizer.between = [separator] * (1 if tokenizer.types_second_text else 2)
        elif kind != "bytelevel":
            raise step.error("type", "which is not supported")
