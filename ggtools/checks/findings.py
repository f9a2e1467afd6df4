"""What a check can report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    message: str
    layer: int | None = None
    is_fault: bool = True
    """False for a difference that no GGUF could avoid, because llama.cpp lacks the feature."""


def runtime_limit(message: str) -> Finding:
    return Finding(message, is_fault=False)
