"""Compares what steers generation: stop tokens, other roles, suppressed tokens and sampling."""

import math
from collections.abc import Iterable, Iterator

from ggtools.checks.findings import Finding, runtime_limit
from ggtools.errors import listing
from ggtools.formats import sampling
from ggtools.formats.tokens import (
    INFILL_SPELLINGS,
    PREFIX,
    SPACE,
    STOP_KEYS,
    SUPPRESSED,
    never_stops,
    spelled_stops,
)
from ggtools.tokenizer.runtime import RuntimeTokenizer
from ggtools.tokenizer.source import SourceTokenizer

_CODE_LLAMAS_END = f"{SPACE}<EOT>"  # llama.cpp's converter names it, though no source file does.
_ROLE_NAMES = {"bos": "bos", "unk": "unknown", "pad": "padding"}


def _same(first: float | str, second: float | str) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return math.isclose(first, second, rel_tol=1e-6)


class GenerationCheck:
    def __init__(self, source: SourceTokenizer, file: RuntimeTokenizer) -> None:
        self.source = source
        self.file = file

    def findings(self) -> list[Finding]:
        return [
            *self._lost_stops(),
            *self._extra_stops(),
            *self._roles(),
            *self._suppressed(),
            *self._sampling(),
        ]

    def _names(self, ids: Iterable[int]) -> str:
        texts = self.source.texts
        return listing(f"{texts.get(index, '')!r} ({index})" for index in sorted(ids))

    def _lost_stops(self) -> Iterator[Finding]:
        source = self.source
        file = self.file
        if lost := set(source.stops) - file.stops:
            text = f"llama.cpp will not stop at {self._names(lost)}, as the source does"
            named = {file.header.count(PREFIX + key, -1) for key in STOP_KEYS}
            if lost <= {file.ids[spelling] for spelling in never_stops(file.ids)}:
                yield runtime_limit(f"{text}: in this vocabulary it never does")
            elif len(named & set(source.stops)) == len(STOP_KEYS):
                yield runtime_limit(f"{text}: it has room for three")
            else:
                yield Finding(f"{text}; set {PREFIX}eos_token_id or eot_token_id")
        elif "eot" in source.roles and (end := source.roles["eot"]) not in file.stops:
            # Nor does transformers stop there.
            yield runtime_limit(f"llama.cpp will not stop at the eot_token {self._names([end])}")

    def _extra_stops(self) -> Iterator[Finding]:
        source = self.source
        file = self.file
        ends = {*source.stops, *source.other_ends, file.ids.get(_CODE_LLAMAS_END)}
        if not source.stops:  # A file must name some token: any but an ordinary one will do.
            ends |= {file.eos} - (source.texts.keys() - source.added.keys())
        spelled = set(spelled_stops(file.ids))
        if extra := file.stops - spelled - ends:
            ordinary = all(i in source.texts and i not in source.added for i in extra)
            keys = [f"{role}_token_id" for role, i in file.special.roles.items() if i in extra]
            keys = [key for key in keys if key.startswith(("eo", "fim"))]
            yield Finding(
                f"llama.cpp will stop at the {'ordinary ' if ordinary else ''}token "
                f"{self._names(extra)}, and the source does not; check {PREFIX}{listing(keys)}"
            )
        elif source.stops and file.eos not in ends:
            yield Finding(
                f"{PREFIX}eos_token_id is {self._names([file.eos])}, but the source ends with "
                f"{self._names(source.stops)}"
            )
        if plain := (file.stops & spelled & source.texts.keys()) - source.added.keys() - ends:
            yield runtime_limit(
                f"llama.cpp stops at the ordinary token {self._names(plain)} for its spelling"
            )

    def _roles(self) -> Iterator[Finding]:
        """Those that leave a text's ids and the stops alone, and so are no fault."""
        source = self.source
        stated = self.file.special.stated
        odd = [
            name
            for role, name in _ROLE_NAMES.items()
            if name in stated and source.roles.get(role, stated[name]) != stated[name]
        ]
        odd += [
            role
            for role, spellings in INFILL_SPELLINGS.items()
            if role in stated and self.file.texts[stated[role]] not in spellings
        ]
        for role in odd:
            yield runtime_limit(
                f"the file's {role} token is {self._names([stated[role]])}, a role that the "
                "source does not give it"
            )

    def _suppressed(self) -> Iterator[Finding]:
        wanted = {index for index in self.source.suppressed if index < len(self.file.texts)}
        if extra := self.file.suppressed - wanted:
            yield Finding(f"{SUPPRESSED} bars {self._names(extra)}, which the source can write")
        if lost := wanted - self.file.suppressed:
            # llama.cpp's converter leaves the key out for most families.
            yield Finding(
                f"the source never writes {self._names(lost)}, but {SUPPRESSED} does not say so",
                is_fault=SUPPRESSED in self.file.header,
            )

    def _sampling(self) -> Iterator[Finding]:
        # Never a fault. These are defaults that any request overrides, publishers set them on
        # purpose, and llama.cpp's converter copies them even where do_sample is false.
        wanted = sampling.DEFAULTS | self.source.sampling
        found = sampling.DEFAULTS | self.file.sampling
        changes = [
            "another sequence of samplers"
            if name == "sequence"
            else f"{name} {found[name]} for {value}"
            for name, value in wanted.items()
            if not _same(value, found[name])
        ]
        if changes:
            yield runtime_limit(
                f"llama.cpp's default sampling ({sampling.PREFIX}*) is not the source's: "
                + ", ".join(changes)
            )
