"""The one error type that ggtools raises for input it cannot accept."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class GGToolsError(Exception):
    """Bad input or a failed read or write. The message names the cause."""

    def __reduce__(self) -> tuple[object, ...]:
        # Pickle would otherwise pass the message to __init__, which a subclass may not take.
        return _rebuild, (type(self), self.args), vars(self)


def _rebuild(kind: type[GGToolsError], arguments: tuple[object, ...]) -> GGToolsError:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def listing(names: Iterable[object], most: int = 5) -> str:
    """Join names for a message, counting those past the first few."""
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def needs_recent_runtime(feature: str) -> str:
    """The note for a file that the older llama.cpp of the tests gets wrong."""
    return f"the file needs a llama.cpp newer than b9222, for {feature}"


def describe(error: OSError) -> str:
    """The reason, after the file's name if it is known."""
    reason = error.strerror or str(error) or type(error).__name__
    return f"{error.filename}: {reason}" if error.filename else reason


@contextmanager
def file_errors(action: str, path: object) -> Iterator[None]:
    """Report an operating-system failure as "cannot ACTION PATH: reason"."""
    try:
        yield
    except OSError as error:
        raise GGToolsError(f"cannot {action} {path}: {error.strerror or error}") from error
