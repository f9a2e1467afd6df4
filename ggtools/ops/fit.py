"""`ggtools size --fit`: which of a model's files run within some memory."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

from ggtools.model.memory import Memory

STORED = "as stored"
"""Stands beside the mixes' names for a GGUF file as it is."""
_ADVISED = (
    STORED,
    *("q8_0", "q6_k_l", "q6_k", "q5_k_l", "q5_k_m", "q5_k_s", "q4_k_l", "q4_k_m", "q4_k_s"),
    *("iq4_xs", "q3_k_xl", "q3_k_l", "q3_k_m", "iq3_m", "iq3_s", "iq3_xs", "iq3_xxs"),
    *("q2_k_l", "q2_k", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"),
)
"""The most faithful first. Floats gain next to nothing on Q8_0, and older types lose to these."""
_POOR = _ADVISED[_ADVISED.index("q2_k_l") :]


@dataclass(frozen=True)
class Candidate:
    total: int
    """Its file, and all else that running it takes."""
    fits: bool
    longest_context: int
    """At which it fits, up to the model's own or the one asked for. 0 if it never does."""


@dataclass(frozen=True)
class Fit:
    limit: int
    cache_bytes: int
    state_bytes: int
    projector_bytes: int
    buffer_bytes: int
    room: int
    """What those leave for the model's file."""
    candidates: dict[str, Candidate]
    """By mix. A GGUF file itself is "as stored"."""
    best: str | None
    command: str | None = None
    """Makes the best. None if nothing fits, or if the file does as it is."""


def fit_within(
    limit: int,
    file_sizes: Mapping[str, int],
    memory: Memory,
    projector_bytes: int,
    context: int,
    longest: int,
) -> Fit:
    def beside(tokens: int) -> int:
        growing = memory.cache_bytes(tokens) + memory.buffer_bytes(tokens)
        return growing + memory.state_bytes + projector_bytes

    room = limit - beside(context)
    contexts = range(1, max(longest, context) + 1)
    candidates = {
        name: Candidate(
            total=size + beside(context),
            fits=size <= room,
            longest_context=bisect.bisect_right(contexts, limit - size, key=beside),
        )
        for name, size in file_sizes.items()
    }
    return Fit(
        limit=limit,
        cache_bytes=memory.cache_bytes(context),
        state_bytes=memory.state_bytes,
        projector_bytes=projector_bytes,
        buffer_bytes=memory.buffer_bytes(context),
        room=max(room, 0),
        candidates=candidates,
        best=next(
            (name for name in _ADVISED if name in candidates and candidates[name].fits), None
        ),
    )


def is_poor(fit: Fit) -> bool:
    """Whether it is worth giving up some context for a better file."""
    return fit.best is None or fit.best in _POOR
