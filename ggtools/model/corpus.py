"""A user's `--text`: plain text, or a dataset with a chat or a text on each line."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ggtools.errors import GGToolsError, file_errors
from ggtools.jsontext import parse_json
from ggtools.model.text import Encoder

MAX_RECORD_CHARACTERS = 20_000_000
_CALIBRATION_RECORDS = 2000
_PASSAGE_CHARACTERS = 20_000
_DATASET_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_FORM = "each line must be a JSON object with `messages`, `conversations` or `text`"


def render_chat(messages: list[dict[str, Any]], tokenizer: Encoder | None) -> str:
    """As the model is shown it. Without a template, each turn follows its speaker's name."""
    if tokenizer is None or tokenizer.chat is None:
        return "\n".join(f"{message['role']}: {message['content']}" for message in messages)
    text = tokenizer.chat.render(messages, prompt_reply=False)
    return text.removeprefix(tokenizer.chat.bos) if tokenizer.before else text


def _message(turn: object) -> dict[str, Any]:
    """Other fields, such as tool calls, stay for the template."""
    if isinstance(turn, dict):
        role = turn.get("role", turn.get("from"))
        content = turn.get("content", turn.get("value")) or ""
        if isinstance(content, list):
            texts = (part.get("text") if isinstance(part, dict) else part for part in content)
            content = "".join(text for text in texts if isinstance(text, str))
        if isinstance(role, str) and isinstance(content, str):
            role = role.strip().lower()
            role = _SHAREGPT_ROLES.get(role, role)
            return turn | {"role": role, "content": content}
    raise GGToolsError("a turn needs `role` and `content`, or `from` and `value`, as text")


def _chat_text(messages: list[dict[str, Any]], tokenizer: Encoder | None) -> str:
    """Many templates pass over a speaker whom they do not know."""
    text = render_chat(messages, tokenizer)
    for message in messages:
        if message["role"] not in _USUAL_ROLES and message["content"].strip() not in text:
            role = message["role"][:40]
            raise GGToolsError(f"the model's chat template leaves out the role {role!r}")
    return text


def _record_text(record: dict[str, Any], tokenizer: Encoder | None) -> str:
    turns = record.get("messages") or record.get("conversations")
    if isinstance(turns, list):
        return _chat_text([_message(turn) for turn in turns], tokenizer)
    if isinstance(text := record.get("text"), str):
        return text + "\n\n"
    raise GGToolsError(_FORM)


def _records(stream: TextIO, path: Path, tokenizer: Encoder | None) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS), ""), 1):
        if not line.strip():
            continue
        try:
            if len(line) == MAX_RECORD_CHARACTERS:
                raise GGToolsError(f"the limit is {MAX_RECORD_CHARACTERS:,} characters")
            if not line.lstrip().startswith("{") or not line.rstrip().endswith("}"):
                raise GGToolsError(f"{_FORM}; to read the file as plain text, name it .txt")
            yield _record_text(parse_json(line.encode(), "it"), tokenizer)
        except GGToolsError as error:
            raise GGToolsError(f"{path}, line {number}: {error}") from None


def _pieces(stream: TextIO) -> Iterator[str]:
    """Each ends with a word."""
    rest = ""
    while more := stream.read(_PASSAGE_CHARACTERS):
        cut = more.rfind(" ") if len(more) == _PASSAGE_CHARACTERS else -1
        cut = cut if cut > 0 else len(more)
        yield rest + more[:cut]
        rest = more[cut:]
    yield rest


def _is_dataset(path: Path) -> bool:
    return path.suffix.lower() in _DATASET_SUFFIXES


def passages(path: Path, tokenizer: Encoder | None) -> Iterator[str]:
    """The text, a little at a time."""
    with file_errors("read", path), open(path, encoding="utf-8-sig") as stream:
        try:
            yield from _records(stream, path, tokenizer) if _is_dataset(path) else _pieces(stream)
        except UnicodeDecodeError:
            raise GGToolsError(f"{path} is not UTF-8 text") from None


def calibration_text(path: Path, tokenizer: Encoder) -> str:
    """All of a plain text, or a dataset's first records: rendering a chat takes a while."""
    most = _CALIBRATION_RECORDS if _is_dataset(path) else None
    return "".join(itertools.islice(passages(path, tokenizer), most))
