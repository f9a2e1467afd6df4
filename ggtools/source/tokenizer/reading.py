"""Added tokens, special tokens, stop tokens and chat templates, reconciled across files."""

import contextlib
import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from ggtools.chat import ChatTemplate, turns
from ggtools.errors import GGToolsError
from ggtools.formats.folder import TEMPLATES_FOLDER, Folder
from ggtools.formats.tokens import spelled_stops
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.source.tokenizer.pieces import Pieces, read_pieces

ROLES = ("bos", "eos", "unk", "pad")


@dataclass(frozen=True)
class Added:
    """A token that is cut out of a text whole, before any merging."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass
class SourceTokenizer:
    pieces: Pieces
    added: dict[int, Added] = field(default_factory=dict)
    roles: dict[str, int] = field(default_factory=dict)
    stops: list[int] = field(default_factory=list)
    before: list[int] = field(default_factory=list)
    """The ids put in front of every text."""
    after: list[int] = field(default_factory=list)
    disputed_bos: bool = False
    """add_bos_token contradicts tokenizer.json. transformers 4 often obeyed it; 5 does not."""
    templates: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def texts(self) -> dict[int, str]:
        """Each token by id. Read it only once `added` is complete."""
        texts = {index: text for text, index in self.pieces.ids.items()}
        return texts | {index: token.content for index, token in self.added.items()}

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: index for index, text in self.texts.items()}

    @property
    def chat(self) -> ChatTemplate | None:
        ends = (self.texts.get(self.roles.get(role, -1), "") for role in ("bos", "eos"))
        return (
            ChatTemplate(self.templates["default"], *ends) if "default" in self.templates else None
        )


def _added(entry: Settings) -> Added:
    content = entry.values.get("content")
    if not isinstance(content, str) or not content:
        raise entry.error("content", "but must be a token's text")
    flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
    return Added(content, *map(entry.flag, flags))


def _read_added(tokenizer: SourceTokenizer, folder: Folder, config: Settings) -> None:
    added, base = tokenizer.added, {}
    for values in tokenizer.pieces.added:
        entry = Settings(values, "tokenizer.json, in added_tokens")
        added[entry.count("id", least=0)] = _added(entry)
    decoder, former = config.section("added_tokens_decoder"), {}
    for key in decoder.values:
        if not re.fullmatch(r"[0-9]{1,9}", key):
            raise decoder.error(key, "but its key must be a token id")
        index, token = int(key), _added(decoder.section(key))
        if index in added and added[index].content != token.content:
            former[index] = added[index].content
            tokenizer.notes.append(
                f"token {index} is {token.content!r}, as tokenizer_config.json renames "
                f"{former[index]!r}"
            )
        added[index] = token
    listed = Settings(folder.json("added_tokens.json"), "added_tokens.json")
    if listed.values:
        base = {index: text for text, index in tokenizer.pieces.ids.items()}
    for text in listed.values:
        index = listed.count(text, least=0)
        known = added[index].content if index in added else base.get(index, text)
        if text not in (known, former.get(index)):
            raise listed.error(text, f"but that id belongs to {known!r}")
        added.setdefault(index, Added(text))


def _content(value: object) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) and text else None


def _mark_special(tokenizer: SourceTokenizer, text: str) -> int:
    """transformers makes each named token a special one, adding it if it is new."""
    added, ids = tokenizer.added, tokenizer.pieces.ids
    index = next((i for i, token in added.items() if token.content == text), ids.get(text))
    if index is None:
        index = max(max(ids.values()), max(added, default=0)) + 1
    added[index] = replace(added.get(index, Added(text)), special=True)
    return index


def _read_roles(tokenizer: SourceTokenizer, named: dict[str, object]) -> None:
    for role in ROLES:
        if text := _content(named.get(f"{role}_token")):
            tokenizer.roles[role] = _mark_special(tokenizer, text)
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = named.get(key)
        items = list(extra.values()) if isinstance(extra, dict) else extra
        known = {token.content for token in tokenizer.added.values()}
        for text in map(_content, items if isinstance(items, list) else ()):
            if text and (text not in known or tokenizer.pieces.post_processors is None):
                _mark_special(tokenizer, text)


def _listed_ids(settings: Settings, key: str) -> list[int]:
    value = settings.values.get(key)
    if isinstance(value, list) or value is None:
        return settings.items(key, int)
    return [settings.count(key, least=-100)]  # Some configs write -1 for "none".


def _read_stops(tokenizer: SourceTokenizer, folder: Folder, config: Config) -> None:
    model = Settings(
        {**config.stated, **{k: v for k, v in config.outer.values.items() if v is not None}},
        config.origin,
    )
    generation = Settings(folder.json("generation_config.json"), "generation_config.json")
    # generate() reads config.json only where generation_config.json is silent.
    listed = _listed_ids(generation if generation.has("eos_token_id") else model, "eos_token_id")
    if absent := [index for index in listed if index not in tokenizer.texts]:
        tokenizer.notes.append(f"eos_token_id {absent[0]} is not a token, and is ignored")
    roles, texts = tokenizer.roles, tokenizer.texts
    stops = [roles["eos"]] if "eos" in roles else []
    tokenizer.stops = list(dict.fromkeys(stops + [i for i in listed if i in texts]))
    for role in ("bos", "pad"):
        for index in _listed_ids(model, f"{role}_token_id")[:1]:
            if index in texts:
                roles.setdefault(role, index)
    if tokenizer.pieces.unknown in tokenizer.ids:
        roles.setdefault("unk", tokenizer.ids[str(tokenizer.pieces.unknown)])
    if (end := _end_of_turn(tokenizer)) is not None:
        tokenizer.stops.append(end)
    tokenizer.stops = tokenizer.stops or spelled_stops(tokenizer.ids)[:1]
    if tokenizer.stops:
        roles.setdefault("eos", tokenizer.stops[0])


def _end_of_turn(tokenizer: SourceTokenizer) -> int | None:
    """The special token with which the template ends a reply, if no stop token is there."""
    chat, texts = tokenizer.chat, tokenizer.texts
    stops = [texts[index] for index in (*tokenizer.stops, *spelled_stops(tokenizer.ids))]
    if chat is None or any(text in chat.text for text in (*stops, "eos_token")):
        return None
    with contextlib.suppress(GGToolsError):
        ending = (
            chat.render(turns("question", "\0"), prompt_reply=False).partition("\0")[2].lstrip()
        )
        for index, token in tokenizer.added.items():
            if token.special and ending.startswith(token.content) and index not in tokenizer.stops:
                return index
    return None


def _read_wrapping(tokenizer: SourceTokenizer, config: Settings) -> None:
    """tokenizer.json's post-processor decides. The flags count only where there is no such file."""
    roles, processors = tokenizer.roles, tokenizer.pieces.post_processors
    if processors is None:
        usual = tokenizer.pieces.sentencepiece is not None
        if usual and "bos" not in roles and "<s>" in tokenizer.ids:
            roles["bos"] = tokenizer.ids["<s>"]
        tokenizer.before = (
            [roles["bos"]] if config.flag("add_bos_token", usual) and "bos" in roles else []
        )
        tokenizer.after = [roles["eos"]] if config.flag("add_eos_token") and "eos" in roles else []
        return
    for step in (Settings(each, "tokenizer.json, in post_processor") for each in processors):
        if step.word("type") == "bytelevel":
            continue
        if step.word("type") != "templateprocessing":
            raise step.error("type", "which is not supported")
        side = tokenizer.before
        for item in (Settings(each, step.origin) for each in step.items("single", dict)):
            if item.has("Sequence"):
                side = tokenizer.after
            else:
                name = str(item.section("SpecialToken").values.get("id"))
                side += step.section("special_tokens").section(name).items("ids", int)
    if config.flag("add_bos_token", bool(tokenizer.before)) != bool(tokenizer.before):
        tokenizer.disputed_bos = True
        tokenizer.notes.append(
            f"BOS is {'' if tokenizer.before else 'not '}added, as tokenizer.json says; "
            "like transformers, we ignore add_bos_token in tokenizer_config.json"
        )


def _read_templates(folder: Folder, config: Settings) -> dict[str, str]:
    templates = {}
    for name in folder.names:
        if name.startswith(f"{TEMPLATES_FOLDER}/") and name.endswith(".jinja"):
            templates[name[len(TEMPLATES_FOLDER) + 1 : -len(".jinja")]] = folder.open(name).text()
    if "chat_template.jinja" in folder:
        return {"default": folder.open("chat_template.jinja").text()} | templates
    holder = Settings(folder.json("chat_template.json"), "chat_template.json")
    holder = holder if holder.has("chat_template") else config
    stated = holder.values.get("chat_template") or {}
    if isinstance(stated, list):
        stated = {
            str(e.get("name")): e.get("template") for e in holder.items("chat_template", dict)
        }
    stated = stated if isinstance(stated, dict) else {"default": stated}
    if not all(isinstance(text, str) for text in stated.values()):
        raise holder.error("chat_template", "but must be a template or a list of named ones")
    return stated | templates


def read_tokenizer(
    model_folder: Folder, model: Config, adapter: Folder | None = None
) -> SourceTokenizer:
    """The model's tokenizer, unless an adapter brings its own."""
    folder = model_folder
    if adapter and any(n in adapter for n in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        folder = adapter
    config = Settings(folder.json("tokenizer_config.json"), "tokenizer_config.json")
    tokenizer = SourceTokenizer(read_pieces(folder, config, model.model_type))
    _read_added(tokenizer, folder, config)
    # transformers reads the older special_tokens_map.json only without added_tokens_decoder.
    legacy = folder.json("special_tokens_map.json")
    stated = {key: value for key, value in config.values.items() if value is not None}
    _read_roles(
        tokenizer, legacy | stated if config.has("added_tokens_decoder") else stated | legacy
    )
    tokenizer.templates = _read_templates(folder, config)
    _read_stops(tokenizer, folder if "generation_config.json" in folder else model_folder, model)
    _read_wrapping(tokenizer, config)
    return tokenizer
