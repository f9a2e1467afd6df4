"""Added tokens, special tokens, stop tokens and chat templates, reconciled across files.

After _from_pretrained in transformers' tokenization_utils_base.py.
"""

import contextlib
import re
from dataclasses import replace

from ggtools.chat import turns
from ggtools.errors import GGToolsError
from ggtools.formats.folder import Folder
from ggtools.formats.tokens import spelled_stops
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.source.task import Task
from ggtools.source.tokenizer_classes import TokenizerClasses
from ggtools.tokenizer.common.source import MATCHING_FLAGS, AddedToken, Pieces, SourceTokenizer
from ggtools.tokenizer.source.files import VOCABULARY_FILES, read_pieces
from ggtools.tokenizer.source.generation import read_sampling
from ggtools.tokenizer.source.reach import example, excerpt, short_texts
from ggtools.tokenizer.source.templates import read_templates
from ggtools.tokenizer.source.wrapping import read_post_processors

ROLES = ("bos", "eos", "unk", "pad")
_GENERATION = "generation_config.json"


def _added(entry: Settings) -> AddedToken:
    content = entry.values.get("content")
    if not isinstance(content, str) or not content:
        raise entry.error("content", "but must be a token's text")
    flags = {flag: entry.flag(flag) for flag in ("special", *MATCHING_FLAGS)}
    return AddedToken(content, **flags)


def _read_added_tokens_decoder(tokenizer: SourceTokenizer, config: Settings) -> dict[int, str]:
    """Returns the former text of each token that it renames."""
    added = tokenizer.added
    decoder = config.section("added_tokens_decoder")
    former = {}
    for key in decoder.values:
        if not re.fullmatch(r"[0-9]{1,9}", key):
            raise decoder.error(key, "but its key must be a token id")
        index = int(key)
        token = _added(decoder.section(key))
        if index in added and added[index].content != token.content:
            former[index] = added[index].content
            tokenizer.notes.append(
                f"token {index} is {token.content!r}, as tokenizer_config.json renames "
                f"{former[index]!r}"
            )
        added[index] = token
    return former


def _read_added_tokens_file(
    tokenizer: SourceTokenizer, folder: Folder, former: dict[int, str]
) -> None:
    listed = Settings(folder.json("added_tokens.json"), "added_tokens.json")
    if not listed.values:
        return
    added = tokenizer.added
    base = {index: text for text, index in tokenizer.pieces.ids.items()}
    for text in listed.values:
        index = listed.count(text, least=0)
        known = added[index].content if index in added else base.get(index, text)
        if text not in (known, former.get(index)):
            raise listed.error(text, f"but that id belongs to {known!r}")
        added.setdefault(index, AddedToken(text))


def _read_added(tokenizer: SourceTokenizer, folder: Folder, config: Settings) -> None:
    for values in tokenizer.pieces.added:
        entry = Settings(values, "tokenizer.json, in added_tokens")
        tokenizer.added[entry.count("id", least=0)] = _added(entry)
    former = _read_added_tokens_decoder(tokenizer, config)
    _read_added_tokens_file(tokenizer, folder, former)


def _content(value: object) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) and text else None


def _mark_special(tokenizer: SourceTokenizer, text: str) -> int:
    """transformers makes each named token a special one, adding it if it is new."""
    added = tokenizer.added
    ids = tokenizer.pieces.ids
    index = next((i for i, token in added.items() if token.content == text), ids.get(text))
    if index is None:
        index = max(max(ids.values()), max(added, default=0)) + 1
    added[index] = replace(added.get(index, AddedToken(text)), special=True)
    return index


def _named_tokens(folder: Folder, config: Settings) -> dict[str, object]:
    # transformers reads the older special_tokens_map.json only without added_tokens_decoder.
    legacy = folder.json("special_tokens_map.json")
    stated = {key: value for key, value in config.values.items() if value is not None}
    return legacy | stated if config.has("added_tokens_decoder") else stated | legacy


def _read_roles(tokenizer: SourceTokenizer, named: dict[str, object]) -> None:
    for role in ROLES:
        if text := _content(named.get(f"{role}_token")):
            tokenizer.roles[role] = _mark_special(tokenizer, text)
    for role, default in tokenizer.pieces.default_roles.items():
        if any(token.content == default for token in tokenizer.added.values()):
            tokenizer.roles.setdefault(role, _mark_special(tokenizer, default))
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
    outer = {key: value for key, value in config.outer.values.items() if value is not None}
    model = Settings(config.stated | outer, config.origin)
    generation = Settings(folder.json(_GENERATION), _GENERATION)
    _read_stops(tokenizer, generation, model)
    _complete_roles(tokenizer, model)
    _complete_stops(tokenizer)
    # Older config.json files list every default, so only do_sample shows a choice there.
    if _GENERATION not in folder and model.values.get("do_sample") is True:
        generation = model
    tokenizer.sampling = read_sampling(generation, config.context_length, tokenizer.notes)
    barred = generation.items("suppress_tokens", int)
    tokenizer.suppressed = sorted({index for index in barred if 0 <= index < config.vocab_size})


def _read_stops(tokenizer: SourceTokenizer, generation: Settings, model: Settings) -> None:
    # generate() reads config.json only where generation_config.json is silent.
    listed = _listed_ids(generation if generation.has("eos_token_id") else model, "eos_token_id")
    if absent := [index for index in listed if index not in tokenizer.texts]:
        tokenizer.notes.append(f"eos_token_id {absent[0]} is not a token, and is ignored")
    roles = tokenizer.roles
    stops = [roles["eos"]] if "eos" in roles else []
    tokenizer.stops = list(dict.fromkeys(stops + [i for i in listed if i in tokenizer.texts]))
    with contextlib.suppress(GGToolsError):  # It may be malformed where it is overridden.
        tokenizer.other_ends = list(_listed_ids(model, "eos_token_id"))
    if "eot" in roles:
        tokenizer.other_ends.append(roles["eot"])


def _complete_roles(tokenizer: SourceTokenizer, model: Settings) -> None:
    """Roles that the tokenizer's settings leave open."""
    roles = tokenizer.roles
    for role in ("bos", "pad"):
        for index in _listed_ids(model, f"{role}_token_id")[:1]:
            if index in tokenizer.texts:
                roles.setdefault(role, index)
    if tokenizer.pieces.unknown in tokenizer.ids:
        roles.setdefault("unk", tokenizer.ids[str(tokenizer.pieces.unknown)])


def _complete_stops(tokenizer: SourceTokenizer) -> None:
    """Stops that no setting names."""
    if (end := _end_of_turn(tokenizer)) is not None:
        tokenizer.stops.append(end)
    tokenizer.stops = tokenizer.stops or spelled_stops(tokenizer.ids, in_every_build=True)[:1]
    if tokenizer.stops:
        tokenizer.roles.setdefault("eos", tokenizer.stops[0])


def _end_of_turn(tokenizer: SourceTokenizer) -> int | None:
    """The special token with which the template ends a reply, if no stop token is there."""
    chat = tokenizer.chat
    spelled = spelled_stops(tokenizer.ids, in_every_build=True)
    stops = [tokenizer.texts[index] for index in (*tokenizer.stops, *spelled)]
    if chat is None or any(text in chat.text for text in (*stops, "eos_token")):
        return None
    with contextlib.suppress(GGToolsError):
        conversation = chat.render(turns("question", "\0"), prompt_reply=False)
        ending = conversation.partition("\0")[2].lstrip()
        for index, token in tokenizer.added.items():
            if token.special and ending.startswith(token.content) and index not in tokenizer.stops:
                return index
    return None


def _wrap_by_flags(tokenizer: SourceTokenizer, config: Settings) -> None:
    """The flags count only where there is no tokenizer.json."""
    roles = tokenizer.roles
    default_bos = tokenizer.pieces.default_bos
    if default_bos is not None and default_bos in tokenizer.ids:
        roles.setdefault("bos", tokenizer.ids[default_bos])
    if config.flag("add_bos_token", default_bos is not None) and "bos" in roles:
        tokenizer.before = [roles["bos"]]
    if config.flag("add_eos_token") and "eos" in roles:
        tokenizer.after = [roles["eos"]]


def _wrap_by_post_processor(tokenizer: SourceTokenizer, config: Settings) -> None:
    read_post_processors(tokenizer)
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


def _correct_rules(tokenizer: SourceTokenizer, config: Settings, classes: TokenizerClasses) -> None:
    """tokenizer.json is not the last word: transformers' classes rebuild some of its rules."""
    pieces = tokenizer.pieces
    has_json = pieces.post_processors is not None
    if correction := pieces.corrected(config, classes):
        if has_json:
            shown = _example_against(tokenizer, correction.pieces)
            tokenizer.notes.append(
                f"text is split as {correction.authority} says, not as tokenizer.json{shown}"
            )
        tokenizer.pieces = correction.pieces
        return
    imposed = pieces.overridden(config, classes) if has_json else None
    if imposed and (shown := _example_against(tokenizer, imposed)):
        tokenizer.notes.append(
            f"text is split as tokenizer.json says, which transformers 5 overrides{shown}"
        )


def _fit_to_task(tokenizer: SourceTokenizer, task: Task, is_encoder: bool) -> None:
    """Nothing is generated, so EOS is free to be the token that is put after a text."""
    if task.lowercase:
        if (lowercased := tokenizer.pieces.lowercased()) is None:
            raise GGToolsError(
                "sentence_bert_config.json sets do_lower_case, which llama.cpp can do only with "
                "a WordPiece tokenizer"
            )
        tokenizer.pieces = lowercased
    if not set(tokenizer.after + tokenizer.between) <= tokenizer.texts.keys():
        raise GGToolsError("tokenizer.json's post-processor adds an id that is not a token")
    if is_encoder and tokenizer.pieces.post_processors is None:
        raise GGToolsError("an encoder needs tokenizer.json, to say what is put around a text")
    joins = tokenizer.after, tokenizer.after * 2
    if task.ranks and is_encoder and tokenizer.between not in joins:
        raise GGToolsError(
            f"the tokenizer parts two texts with the ids {tokenizer.between}; llama.cpp can only "
            "use the end token, once or twice"
        )
    tokenizer.generates = False
    if tokenizer.after:
        tokenizer.stops = tokenizer.after[:1]
        tokenizer.roles["eos"] = tokenizer.after[0]


def read_tokenizer(
    model_folder: Folder, model: Config, adapter: Folder | None = None
) -> SourceTokenizer:
    """The model's tokenizer. Whatever part of one an adapter brings comes first."""

    def holder(*names: str) -> Folder:
        return adapter if adapter and any(name in adapter for name in names) else model_folder

    folder = holder(*VOCABULARY_FILES)
    values = folder.json("tokenizer_config.json")
    if adapter and folder is not adapter:
        values |= adapter.json("tokenizer_config.json")
    config = Settings(values, "tokenizer_config.json")
    classes = (model.wrapper and model.wrapper.tokenizer_classes) or model.tokenizer_classes
    tokenizer = SourceTokenizer(read_pieces(folder, config, classes))
    _read_added(tokenizer, folder, config)
    _read_roles(tokenizer, _named_tokens(folder, config))
    _correct_rules(tokenizer, config, classes)
    tokenizer.templates = read_templates(model_folder, adapter, tokenizer.notes)
    _read_generation(tokenizer, holder(_GENERATION), model)
    if tokenizer.pieces.post_processors is None:
        _wrap_by_flags(tokenizer, config)
    else:
        _wrap_by_post_processor(tokenizer, config)
    if model.task:
        _fit_to_task(tokenizer, model.task, model.is_encoder)
    return tokenizer
