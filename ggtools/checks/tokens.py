"""Compares a file's tokenizer with the source's: vocabulary, ids, BOS and template."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from ggtools.checks.findings import Finding, runtime_limit
from ggtools.checks.generation import GenerationCheck
from ggtools.checks.token_types import type_findings
from ggtools.errors import listing
from ggtools.formats.tokens import CUT_OUT, PREFIX, SPACE, TEMPLATE, template_key
from ggtools.tokenizer.runtime import RuntimeTokenizer
from ggtools.tokenizer.source import AddedToken, SourceEncoder
from ggtools.tokenizer.source.reach import within_reach

HARD_TEXTS = (
    "Hello world, and welcome.",
    " leading, double  and trailing spaces   ",
    "tabs\tand\t\tlines\n\n\nindented:\n    four\n        eight \r\nend \n",
    "1 22 333 4444 55555 3.14159 1,000,000 x86_64 2025-01-31 ½ ٣٤٥   789",
    "I'm sure they'll say it's John's, but DON'T ask; we'd've 'quoted' O'NEIL'S",
    "camelCase PascalCase SHOUTING snake_case HTTPServer iPhone ÉcoleÉté ПриветМир",
    "数学是科学的语言。日本語のテキスト、カタカナ。한국어 문장입니다abc漢字123",
    "naïve café, Größe, ελληνικά, हिन्दी भाषा, العربية, ไทย",
    "cafe\u0301 \ufb01ne\u00a0print \uff21\uff22",
    "🙂 👩‍💻🚀 🇳🇿 ❤️ ok👍🏽!",
    "def f(x):\n\treturn {'a': x[0]**2, \"b\": None}  # <tag/> a/b//c\n\n/* ... */ $5 +=->",
    "https://example.org/a?b=1&c=%20 ...!!! ?\n/",
)
_MOST_ADDED_PROBED = 2000
_VOCABULARY_PROBES = 600


def _first_difference(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def _as_rendered(template: str) -> str:
    """Jinja ignores the kind of line end, and the last one."""
    return template.replace("\r\n", "\n").removesuffix("\n")


class TokenCheck:
    def __init__(self, encoder: SourceEncoder, file: RuntimeTokenizer) -> None:
        self.encoder = encoder
        self.source = encoder.tokenizer
        self.file = file

    def findings(self, extra_text: str | None) -> list[Finding]:
        return [
            *self._vocabulary(),
            *self._merges(),
            *self._ids(extra_text),
            *self._chat_spaces(),
            *type_findings(self.source, self.file),
            *self._wrapping(),
            *(self._generation() if self.source.generates else ()),
        ]

    def _generation(self) -> Iterator[Finding]:
        yield from GenerationCheck(self.source, self.file).findings()
        yield from self._templates()
        yield from self._template_tokens()

    def pair_findings(self) -> Iterator[Finding]:
        """For a reranker: how llama.cpp's server joins a query and a document."""
        source = self.source
        key = template_key("rerank")
        if key in self.file.header:
            yield runtime_limit(f"the source has no prompt by which to check {key}")
        elif self.file.pair_marks != (source.between, source.after):
            between, after = self.file.pair_marks
            yield Finding(
                f"a query and its document end with ids {source.between} and {source.after} in the "
                f"source, but {between} and {after} in the file; check add_eos_token and "
                "add_sep_token"
            )

    def _name(self, index: int) -> str:
        return f"{self.source.texts.get(index, '')!r} ({index})"

    def _spellings(self, index: int, text: str) -> tuple[str, str]:
        if index in self.source.added:
            return text, text.replace(SPACE, " ")
        return self.file.model.spelling(text), text.replace(SPACE, " ")

    def _vocabulary(self) -> Iterator[Finding]:
        theirs = list(self.file.texts)
        wrong = []
        for index, text in self.source.texts.items():
            if index >= len(theirs):
                if not self.source.is_special(index):
                    wrong.append(f"{self._name(index)} is missing")
            elif text and theirs[index] not in self._spellings(index, text):
                wrong.append(f"{self._name(index)} is {theirs[index]!r}")
        if wrong:
            yield Finding(f"the vocabulary differs: {listing(wrong, 3)}")

    def _merges(self) -> Iterator[Finding]:
        if self.file.model.merges is None:
            return
        ours = self.source.pieces.merges
        theirs = list(self.file.model.merges)
        if ours == theirs or (
            self.source.pieces.merges_are_derived and self._follows_ranks(theirs)
        ):
            return
        first = _first_difference(ours, theirs)
        yield Finding(f"the merges differ from the source's, first at number {first}")

    def _follows_ranks(self, merges: list[str]) -> bool:
        """Whether each merge makes a token, in the tokens' order. Converters differ in the rest."""
        made = [self.source.ids.get(merge.replace(" ", ""), -1) for merge in merges]
        return made == sorted(made) and -1 not in made

    def _unmade_tokens(self) -> list[int]:
        """Where the list of merges may differ, the tokens that only the source's list makes."""
        pieces = self.source.pieces
        if not pieces.merges_are_derived:
            return []
        unmade = {merge.replace(" ", "") for merge in pieces.merges}
        unmade -= {merge.replace(" ", "") for merge in self.file.model.merges or ()}
        return sorted(pieces.ids[text] for text in unmade)

    def _probes(self, extra_text: str | None) -> Iterator[str]:
        yield from HARD_TEXTS
        size = len(self.file.texts)
        added = [
            t.content for i, t in self.source.added.items() if i < size and SPACE not in t.content
        ]
        uncut = sorted(set(added) - self.file.cut_out.keys())
        for token in (added + uncut)[-_MOST_ADDED_PROBED:]:
            yield f"a{token}b {token} c"
        ordinary = [i for i in self.source.texts if i < size and i not in self.source.added]
        sample = ordinary[:: max(len(ordinary) // _VOCABULARY_PROBES, 1)]
        for start in range(0, len(sample), 20):
            yield " ".join(self.encoder.decode([index]) for index in sample[start : start + 20])
        for index in self._unmade_tokens()[:_VOCABULARY_PROBES]:
            yield self.encoder.decode([index])
        yield from (extra_text or "")[:20_000].splitlines(keepends=True)

    @cached_property
    def _chat_matches(self) -> dict[bool, bool]:
        """For each add_space_prefix, whether a chat prompt gets the source's ids.

        Empty unless the source has a Metaspace, which neither setting matches on every text.
        """
        chat = self.source.chat
        heeds_key = self.file.model.space_prefix is not None
        if not (chat and heeds_key and self.source.pieces.leading_space_varies):
            return {}
        prompt = chat.sample_prompt()
        expected = self.encoder.encode(prompt)
        return {
            prefix: self.file.with_space_prefix(prefix).encode(prompt) == expected
            for prefix in (True, False)
        }

    def _chat_spaces(self) -> Iterator[Finding]:
        matches = self._chat_matches
        prefix = bool(self.file.model.space_prefix)
        if matches and matches[not prefix] and not matches[prefix]:
            yield Finding(
                f"token ids differ in chat prompts, which {'gain' if prefix else 'lose'} spaces "
                f"around their markers; set {PREFIX}add_space_prefix to {str(not prefix).lower()}"
            )

    @cached_property
    def _reachable(self) -> SourceEncoder:
        source = self.source
        file = self.file
        prefix = source.pieces.adds_leading_space
        if self._chat_matches and not self._chat_matches[True]:
            prefix = bool(file.model.space_prefix)
        within = within_reach(source, prefix, file.rstrip)
        for index, kind in file.special.forced_types.items():
            if kind not in CUT_OUT:
                within.added.pop(index, None)
            elif index in source.texts:
                within.added.setdefault(index, AddedToken(source.texts[index]))
        if within.pieces.pre_tokenizers != source.pieces.pre_tokenizers:
            # Where llama.cpp only comes near a rule, its own flag comes with it.
            within.pieces.ignore_merges = file.model.ignore_merges
        return SourceEncoder(within)

    def _ids(self, extra_text: str | None) -> Iterator[Finding]:
        unavoidable = None
        for text in self._probes(extra_text):
            got = self.file.encode(text)
            expected = self.encoder.encode(text)
            if got == expected:
                continue
            same = _first_difference(got, expected)
            ours, theirs = (
                [self.source.texts.get(i, "?") for i in ids[same : same + 4]]
                for ids in (expected, got)
            )
            example = f"in {text[:50]!r} the source has {ours} where llama.cpp has {theirs}"
            if got != self._reachable.encode(text):
                keys = self.file.model.deciding_keys
                yield Finding(f"token ids differ: {example}. Check {PREFIX}{keys} and token_type")
                return
            unavoidable = unavoidable or example
        if unavoidable:
            yield runtime_limit(
                "llama.cpp lacks a feature of this tokenizer (a normalizer, or a rule on "
                f"splitting): {unavoidable}"
            )

    def _wrapping(self) -> Iterator[Finding]:
        source = self.source
        file = self.file
        if file.model.always_adds_bos and not source.before:
            yield runtime_limit("llama.cpp always adds BOS with this tokenizer model")
        elif source.disputed_bos and file.before == [source.roles.get("bos")] != source.before:
            yield runtime_limit(
                "the file adds BOS, as add_bos_token says but tokenizer.json does not"
            )
        elif len(source.before) > 1 and file.before in ([], source.before[:1]):
            start = "".join(source.texts.get(index, "") for index in source.before)
            yield runtime_limit(f"texts start with {start!r}, but llama.cpp adds one token at most")
        elif source.before != file.before:
            yield Finding(
                f"texts start with ids {source.before} in the source but {file.before} in the "
                "file; check add_bos_token and bos_token_id"
            )
        if source.after != file.after:
            yield Finding(
                f"texts end with ids {source.after} in the source but {file.after} in the "
                "file; check add_eos_token"
            )

    def _templates(self) -> Iterator[Finding]:
        header = self.file.header
        for name, text in self.source.templates.items():
            key = template_key(name)
            if key not in header:
                yield Finding(
                    f"the chat template is missing: the source has one, but there is no {key}"
                )
            elif _as_rendered(header.text(key)) != _as_rendered(text):
                yield Finding(f"the chat template in {key} differs from the source's")
        known = set(map(template_key, self.source.templates))
        for key in header.checkpoint.metadata:
            if (key == TEMPLATE or key.startswith(f"{TEMPLATE}.")) and key not in known:
                yield runtime_limit(f"the source has no such template as {key}, to check it by")

    def _template_tokens(self) -> Iterator[Finding]:
        ours = self.source.chat
        theirs = self.file.chat
        if ours is None or theirs is None:
            return
        for role, wanted, found in (("bos", ours.bos, theirs.bos), ("eos", ours.eos, theirs.eos)):
            if f"{role}_token" in ours.text and wanted and wanted != found:
                yield Finding(
                    f"the chat template's {role}_token is {wanted!r} in the source but "
                    f"{found!r} in the file"
                )
