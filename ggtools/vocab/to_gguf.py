"""A source tokenizer as GGUF keys, with notes on whatever llama.cpp will do differently."""

import json
import re
from collections import Counter

import numpy as np

from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Metadata, Strings
from ggtools.formats.sampling import sampling_keys
from ggtools.formats.tokens import (
    GEMMA4_SHOWN,
    PREFIX,
    SPACE,
    STOP_KEYS,
    SUPPRESSED,
    TEMPLATE,
    TokenType,
    spelled_stops,
    template_key,
)
from ggtools.source.tokenizer import SourceTokenizer
from ggtools.source.tokenizer.pieces import (
    ESCAPE_SPACES,
    PREPEND_SPACE,
    Step,
    scores_by_merge,
)
from ggtools.source.tokenizer.reach import example, excerpt, short_texts, within_reach
from ggtools.source.tokenizer.tokenizer import cutter
from ggtools.vocab.splitting import recognise

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
ROLE_KEYS = {"bos": "bos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
_PHI3_NAME = re.compile(r"(phi)-?3", re.IGNORECASE)
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


def _wants_space_prefix(source: SourceTokenizer) -> bool:
    """llama.cpp adds a space before every stretch of text or before none; a Metaspace chooses.

    The setting that gets fewer stretches of a chat prompt wrong wins. metaspace.prepend_scheme
    is no help: llama.cpp's SentencePiece ignores it.
    """
    scheme = source.pieces.prepend_scheme
    if scheme == "never" or source.chat is None or PREPEND_SPACE in source.pieces.normalizers:
        return source.pieces.adds_leading_space
    markers = cutter({token.content for token in source.added.values()})
    stretches = markers.split(source.chat.sample_prompt())[::2]
    spaced = [
        (scheme == "always" or position == 0) and not text.startswith(" ")
        for position, text in enumerate(stretches)
        if text
    ]
    return spaced.count(True) >= spaced.count(False)


class Translation:
    """`keys` are the metadata; `name` is a general.name that does not disturb tokenizing."""

    def __init__(self, source: SourceTokenizer, rows: int, architecture: str, name: str) -> None:
        self.source, self.pieces, self.rows = source, source.pieces, rows
        self.keys: Metadata = {}
        self.notes, self.differences = list(source.notes), list[str]()
        self.space_prefix = self.pieces.byte_fallback and _wants_space_prefix(source)
        self.stripping: set[str] = set()
        self._list_tokens()
        if self.pieces.byte_fallback:
            self._sentencepiece(architecture)
        else:
            self._byte_level()
        self._set("tokens", Strings.of(self.tokens))
        self._set("token_type", self.types)
        self._special_tokens()
        self._stop_tokens()
        self._templates()
        self.keys |= sampling_keys(source.sampling)
        if source.suppressed:
            self.keys[SUPPRESSED] = np.array(source.suppressed, np.int32)
        self.name = self._settle_stripping(name)
        if self.differences:
            self.notes.append(
                "llama.cpp will tokenize some texts differently, as it lacks: "
                + "; ".join(self.differences)
                + self._example()
            )

    def _example(self) -> str:
        texts = short_texts(self.source)
        small = excerpt(self.source, texts)
        return example(small, within_reach(small, self.space_prefix, self.stripping), texts)

    def _set(self, key: str, value: str | np.generic | np.ndarray | Strings) -> None:
        self.keys[PREFIX + key] = value

    def _list_tokens(self) -> None:
        source, texts = self.source, self.source.texts
        needed = {*source.stops, *source.before, *source.after, source.roles.get("bos")}
        if beyond := [index for index in texts if index >= self.rows]:
            if any(
                i in needed or i not in source.added or not source.added[i].special for i in beyond
            ):
                raise GGToolsError(
                    f"the tokenizer has {max(texts) + 1:,} tokens but the embedding has only "
                    f"{self.rows:,} rows, none for {listing(repr(texts[i]) for i in beyond)}. "
                    "Call resize_token_embeddings before saving"
                )
            self.notes.append(
                "dropped special tokens that have no embedding: "
                f"{listing(texts[i] for i in beyond)}"
            )
        self.added = {index: token for index, token in source.added.items() if index < self.rows}
        self.tokens = [texts.get(index) or f"[PAD{index}]" for index in range(self.rows)]
        self.types = np.full(self.rows, TokenType.UNUSED, np.int32)
        spelled = [index for index, text in texts.items() if index < self.rows and text]
        self.types[spelled] = TokenType.NORMAL
        for index, token in self.added.items():
            self.types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        if len(set(self.tokens)) < self.rows:
            twice = [repr(text) for text, count in Counter(self.tokens).items() if count > 1]
            raise GGToolsError(f"llama.cpp needs each token once, but two ids are {listing(twice)}")

    def _check_merges(self) -> None:
        ids = self.source.ids
        for merge in self.pieces.merges:
            if merge.count(" ") != 1 or merge.replace(" ", "") not in ids:
                raise GGToolsError(f"the merge {merge!r} does not make a token of the vocabulary")

    def _byte_level(self) -> None:
        splitting = recognise(self.pieces, {token.content for token in self.added.values()})
        self._check_merges()
        self._set("model", "gpt2")
        self._set("pre", splitting.names[0])
        self._set("merges", Strings.of(self.pieces.merges))
        self._note_normalizers(self.pieces.normalizers)
        if splitting.approximate:
            self.differences.append("letter case beyond ASCII, and in older builds combining marks")

    def _note_normalizers(self, steps: list[Step]) -> None:
        if steps:
            self.differences.append(
                f"the normalizer ({listing(step.get('type') for step in steps)})"
            )

    def _check_space_rules(self) -> None:
        normalizers = self.pieces.normalizers
        escapes = ESCAPE_SPACES in normalizers
        self._note_normalizers([n for n in normalizers if n not in (ESCAPE_SPACES, PREPEND_SPACE)])
        for step in self.pieces.pre_tokenizers:
            at_spaces = step.get("type") == "Split" and step.get("pattern") == {"String": " "}
            if step.get("type") == "Metaspace" and step.get("replacement") == SPACE:
                escapes = True
                if self.space_prefix:
                    self.differences.append(
                        "Metaspace's rule for leading spaces (it always adds one)"
                    )
                elif self.pieces.adds_leading_space:
                    self.differences.append(
                        "Metaspace's rule for leading spaces (it adds none, to suit chat prompts; "
                        "start a plain prompt with a space)"
                    )
                if step.get("split", True) and any(SPACE in text[1:] for text in self.pieces.ids):
                    self.differences.append("splitting at spaces")
            elif not (escapes and at_spaces):  # Once escaped, there are none to split at.
                escapes = False
                break
        if not escapes:
            rule = json.dumps([*normalizers, *self.pieces.pre_tokenizers], ensure_ascii=False)
            raise GGToolsError(f"llama.cpp's SentencePiece cannot split text like this: {rule}")

    def _scores(self) -> np.ndarray:
        if self.pieces.scores is not None:
            scores = np.zeros(max(self.rows, len(self.pieces.scores)), np.float32)
            scores[: len(self.pieces.scores)] = self.pieces.scores
            return scores[: self.rows]
        self._check_merges()
        scores = np.array(scores_by_merge(self.pieces.merges, self.tokens), np.float32)
        # One merge for each token means that the list is not SentencePiece's.
        if -scores.min() == len(self.pieces.merges):
            self.differences.append(
                "merging by a list (it joins any two pieces that spell a token)"
            )
        return scores

    def _sentencepiece(self, architecture: str) -> None:
        ids = self.source.ids
        absent = [text for text in BYTE_TOKENS if ids.get(text, self.rows) >= self.rows]
        # Gemma has a plain tab in place of its byte, and llama.cpp looks for that too.
        if any(chr(int(text[3:5], 16)) not in ids or text >= "<0x80>" for text in absent):
            raise GGToolsError(f"llama.cpp needs every byte token, but lacks {listing(absent)}")
        self._check_space_rules()
        prefix = self.space_prefix
        self.types[[ids[text] for text in BYTE_TOKENS if text not in absent]] = TokenType.BYTE
        if self.source.roles.get("unk", self.rows) < self.rows:
            self.types[self.source.roles["unk"]] = TokenType.UNKNOWN
        for index, token in self.added.items():
            if SPACE in token.content and not token.special:
                # llama.cpp prints these as they stand. Merging makes those in the base vocabulary.
                if token.content in self.pieces.ids and self.pieces.scores is None:
                    self.types[index] = TokenType.NORMAL
                elif (spaced := token.content.replace(SPACE, " ")) not in ids:
                    self.tokens[index] = spaced
        if prefix and any(token.normalized for token in self.added.values()):
            self.differences.append("matching added tokens after the space prefix")
        self._set("add_space_prefix", np.bool_(prefix))
        # llama.cpp's tokenizer for Gemma 4 splits at line ends, so no token may cross one.
        fits_gemma4 = architecture == "gemma4" and self.pieces.merges and not prefix
        if fits_gemma4 and not any("\n" in text and text.strip("\n") for text in ids):
            self._check_merges()
            self._set("model", "gemma4")
            self._set("merges", Strings.of(self.pieces.merges))
            for index, token in self.added.items():
                if GEMMA4_SHOWN.fullmatch(token.content):
                    self.types[index] = TokenType.USER_DEFINED
            if not self.source.before:
                self.differences.append("a way to leave out Gemma 4's BOS")
        else:
            self._set("model", "llama")
            self._set("pre", "default")
            self._set("scores", self._scores())

    def _special_tokens(self) -> None:
        source = self.source
        roles = {role: index for role, index in source.roles.items() if index < self.rows}
        if (
            len(source.before) > 1
            or source.after not in ([], source.stops[:1])
            or any(i not in source.texts for i in source.before)
        ):
            ids = listing(source.before + source.after)
            raise GGToolsError(
                f"the post-processor adds tokens {ids}; llama.cpp adds only BOS and EOS"
            )
        if source.before:
            roles["bos"] = source.before[0]
        for role, key in ROLE_KEYS.items():
            if role in roles:
                self._set(key, np.uint32(roles[role]))
        self._set("add_bos_token", np.bool_(source.before != []))
        self._set("add_eos_token", np.bool_(source.after != []))

    def _stop_tokens(self) -> None:
        source, stops = self.source, self.source.stops
        if not stops:
            # Left unset, llama.cpp would stop at some ordinary token: 11, or 2.
            spare = np.flatnonzero(np.isin(self.types, (TokenType.UNUSED, TokenType.CONTROL)))
            if not len(spare):
                raise GGToolsError(
                    "the tokenizer has no EOS token; name one as eos_token in tokenizer_config.json"
                )
            self.notes.append("the model has no stop token, so generation will not end by itself")
            self._set(STOP_KEYS[0], np.uint32(spare[-1]))
            return
        spelled = spelled_stops(source.ids)
        dependable = spelled_stops(source.ids, in_every_build=True)
        others = [index for index in stops[1:] if index not in dependable]
        others.sort(key=lambda index: index in spelled)
        # The tokenizer's eot_token gets its own key, unless a stop token needs the room.
        if (end := source.roles.get("eot", self.rows)) < self.rows:
            rest = [index for index in others if index != end]
            others = [end, *rest] if len(rest) <= 1 else others
        named = stops[:1] + others
        for key, index in zip(STOP_KEYS, named, strict=False):
            self._set(key, np.uint32(index))
        if len(stops) > 1:
            self._set("eos_token_ids", np.array(stops, np.int32))  # Ollama's key.
        if lost := [index for index in named[len(STOP_KEYS) :] if index not in spelled]:
            texts = listing(source.texts[index] for index in lost)
            self.notes.append(
                f"llama.cpp has room for three stop tokens, and will not stop at {texts}"
            )

    def _templates(self) -> None:
        keys = {template_key(name): text for name, text in self.source.templates.items()}
        self.keys |= keys
        if TEMPLATE not in keys:
            self.notes.append("the model has no chat template")
        if names := [key.removeprefix(f"{TEMPLATE}.") for key in keys if key != TEMPLATE]:
            self.keys[f"{TEMPLATE}s"] = Strings.of(names)

    def _settle_stripping(self, name: str) -> str:
        """No key stores rstrip, but a name containing "phi-3" switches on Phi-3's pattern of it."""
        tokens = self.added.values()
        texts, stripping = {t.content for t in tokens}, {t.content for t in tokens if t.rstrip}
        like_phi3 = texts >= _PHI3_UNSTRIPPED | {"</s>"} and stripping == texts - _PHI3_UNSTRIPPED
        for flag in ("lstrip", "single_word") if like_phi3 else ("lstrip", "rstrip", "single_word"):
            if flagged := [token.content for token in tokens if getattr(token, flag)]:
                self.differences.append(f"{flag} on {listing(flagged, 3)}")
        if like_phi3:
            self.stripping = stripping
            return name if _PHI3_NAME.search(name) else f"{name} (Phi-3)"
        return _PHI3_NAME.sub(r"\1 3", name)


def without_tokenizer() -> Metadata:
    return {PREFIX + "model": "none"}
