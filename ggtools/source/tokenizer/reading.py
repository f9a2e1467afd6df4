"""Added tokens, special tokens, stop tokens and chat templates, reconciled across files."""

import contextlib
import re
from dataclasses import replace

from ggtools.chat import turns
from ggtools.errors import GGToolsError
from ggtools.formats.folder import Folder
from ggtools.formats.tokens import spelled_stops
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.source.tokenizer.classes import corrected, unfollowed
from ggtools.source.tokenizer.generation import read_sampling
from ggtools.source.tokenizer.pieces import Pieces, read_pieces
from ggtools.source.tokenizer.reach import example, excerpt, short_texts
from ggtools.source.tokenizer.templates import read_templates
from ggtools.source.tokenizer.tokenizer import Added, SourceTokenizer

ROLES = ("bos", "eos", "unk", "pad")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_GENERATION = "generation_config.json"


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
    if end := _content(named.get("eot_token")):
        is_added = any(token.content == end for token in tokenizer.added.values())
        if is_added or end in tokenizer.pieces.ids:  # The model cannot write a new one.
            tokenizer.roles["eot"] = _mark_special(tokenizer, end)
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


def _read_generation(tokenizer: SourceTokenizer, folder: Folder, config: Config) -> None:
    model = Settings(
        {**config.stated, **{k: v for k, v in config.outer.values.items() if v is not None}},
        config.origin,
    )
    generation = Settings(folder.json(_GENERATION), _GENERATION)
    _read_stops(tokenizer, generation, model)
    # Older config.json files list every default, so only do_sample shows a choice there.
    if _GENERATION not in folder and model.values.get("do_sample") is True:
        generation = model
    tokenizer.sampling = read_sampling(generation, config.context, tokenizer.notes)
    barred = generation.items("suppress_tokens", int)
    tokenizer.suppressed = sorted({index for index in barred if 0 <= index < config.vocab})


def _read_stops(tokenizer: SourceTokenizer, generation: Settings, model: Settings) -> None:
    # generate() reads config.json only where generation_config.json is silent.
    listed = _listed_ids(generation if generation.has("eos_token_id") else model, "eos_token_id")
    if absent := [index for index in listed if index not in tokenizer.texts]:
        tokenizer.notes.append(f"eos_token_id {absent[0]} is not a token, and is ignored")
    roles, texts = tokenizer.roles, tokenizer.texts
    stops = [roles["eos"]] if "eos" in roles else []
    tokenizer.stops = list(dict.fromkeys(stops + [i for i in listed if i in texts]))
    with contextlib.suppress(GGToolsError):  # It may be malformed where it is overridden.
        tokenizer.other_ends = list(_listed_ids(model, "eos_token_id"))
    if "eot" in roles:
        tokenizer.other_ends.append(roles["eot"])
    for role in ("bos", "pad"):
        for index in _listed_ids(model, f"{role}_token_id")[:1]:
            if index in texts:
                roles.setdefault(role, index)
    if tokenizer.pieces.unknown in tokenizer.ids:
        roles.setdefault("unk", tokenizer.ids[str(tokenizer.pieces.unknown)])
    if (end := _end_of_turn(tokenizer)) is not None:
        tokenizer.stops.append(end)
    tokenizer.stops = tokenizer.stops or spelled_stops(tokenizer.ids, in_every_build=True)[:1]
    if tokenizer.stops:
        roles.setdefault("eos", tokenizer.stops[0])


def _end_of_turn(tokenizer: SourceTokenizer) -> int | None:
    """The special token with which the template ends a reply, if no stop token is there."""
    chat, texts = tokenizer.chat, tokenizer.texts
    spelled = spelled_stops(tokenizer.ids, in_every_build=True)
    stops = [texts[index] for index in (*tokenizer.stops, *spelled)]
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


def _example_against(tokenizer: SourceTokenizer, other: Pieces) -> str:
    texts = short_texts(tokenizer)
    small = excerpt(tokenizer, texts)
    other = replace(other, ids=small.pieces.ids, merges=small.pieces.merges)
    return example(small, replace(small, pieces=other), texts)


def _correct_rules(tokenizer: SourceTokenizer, config: Settings, model: Config) -> None:
    pieces, authority = corrected(tokenizer.pieces, config, model)
    if pieces.post_processors is None:  # There is no tokenizer.json to disagree with.
        tokenizer.pieces = pieces
    elif pieces is not tokenizer.pieces:
        shown = _example_against(tokenizer, pieces)
        tokenizer.notes.append(f"text is split as {authority} says, not as tokenizer.json{shown}")
        tokenizer.pieces = pieces
    elif (imposed := unfollowed(pieces, config, model)) and (
        shown := _example_against(tokenizer, imposed)
    ):
        tokenizer.notes.append(
            f"text is split as tokenizer.json says, which transformers 5 overrides{shown}"
        )


def read_tokenizer(
    model_folder: Folder, model: Config, adapter: Folder | None = None
) -> SourceTokenizer:
    """The model's tokenizer. Whatever part of one an adapter brings comes first."""
    folder = adapter if adapter and any(n in adapter for n in _VOCABULARIES) else model_folder
    values = folder.json("tokenizer_config.json")
    if adapter and folder is not adapter:
        values |= adapter.json("tokenizer_config.json")
    config = Settings(values, "tokenizer_config.json")
    tokenizer = SourceTokenizer(read_pieces(folder, config, model.model_type))
    _read_added(tokenizer, folder, config)
    # transformers reads the older special_tokens_map.json only without added_tokens_decoder.
    legacy = folder.json("special_tokens_map.json")
    stated = {key: value for key, value in config.values.items() if value is not None}
    _read_roles(
        tokenizer, legacy | stated if config.has("added_tokens_decoder") else stated | legacy
    )
    _correct_rules(tokenizer, config, model)
    tokenizer.templates = read_templates(model_folder, adapter, tokenizer.notes)
    _read_generation(
        tokenizer, adapter if adapter and _GENERATION in adapter else model_folder, model
    )
    _read_wrapping(tokenizer, config)
    return tokenizer
