"""`pytest --fast`: a subset that picks itself, so that no list of tests has to be kept.

A test is skipped at the moment that it asks for an oracle, starts a process or serves on a socket.
Of a test's parametrized cases, only the first few run.
"""

import sys
import traceback
from collections import Counter

import pytest

CASES = 2
_SLOW_EVENTS = ("subprocess.Popen", "socket.bind")
_enabled = False


def enable():
    global _enabled
    _enabled = True
    sys.addaudithook(_skip_processes_and_servers)


def skip_if_enabled(what):
    if _enabled:
        pytest.skip(f"--fast leaves out tests that need {what}")


def _skip_processes_and_servers(event, _arguments):
    """Only a test's own: ggtools may need a process to compile, and libraries probe on import."""
    if event not in _SLOW_EVENTS:
        return
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "tests":
            skip_if_enabled("a process or a server")
        if package not in sys.stdlib_module_names:
            return


def first_cases(items):
    seen = Counter()
    kept = []
    for item in items:
        test = item.nodeid.partition("[")[0]
        seen[test] += 1
        if seen[test] <= CASES:
            kept.append(item)
    return kept
