"""`pytest --fast`: a subset that picks itself, so that no list of tests has to be kept.

A test is skipped at the moment that it asks for an oracle, starts a process or serves on a socket.
Only the first tests of a file run, and of a parametrized test only its first case.
"""

import sys
import traceback
from collections import defaultdict
from itertools import islice

import pytest

TESTS_PER_FILE = 10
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
    files = defaultdict(dict)
    for item in items:
        files[item.path].setdefault(item.nodeid.partition("[")[0], item)
    return [item for tests in files.values() for item in islice(tests.values(), TESTS_PER_FILE)]
