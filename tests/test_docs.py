"""The examples in the README and the manual run, and the manual covers every option."""

import doctest
import inspect
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import ggtools
from ggtools.cli import main
from tests.support.files import cli
from tests.support.places import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FUNCTIONS = [name for name in ggtools.__all__ if name.islower()]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Work in a folder with what the examples read."""
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    shutil.copy(ROOT / "LICENSE", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_dir_lists_the_functions_without_importing_them():
    script = "import sys, ggtools; print(*dir(ggtools), *sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {*FUNCTIONS, "GGToolsError"} <= set(printed)
    assert "numpy" not in printed


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_its_arguments_and_its_example_runs(name, checkout):
    function = getattr(ggtools, name)
    text = inspect.getdoc(function)
    arguments = re.search(r"^Args:\n(.*)^Returns:", text, re.MULTILINE | re.DOTALL)[1]
    documented = re.findall(r"^    (\w+): ", arguments, re.MULTILINE)
    assert documented == list(inspect.signature(function).parameters)

    ggtools.convert("samples/mini-llama", "mini.gguf", "q4_k_m")
    example = doctest.DocTestParser().get_doctest(text, {"ggtools": ggtools}, name, None, 0)
    assert f"ggtools.{name}(" in text
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run(page, checkout):
    names = {}
    for language, code in EXAMPLE.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            if program == "ggtools":
                assert (result := cli(*arguments)).status == 0, result
            else:  # The two set-up scripts. .ci/run runs them.
                assert arguments[0] in (ROOT / ".ci" / "run").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text("utf-8"))
    ):
        assert (page.parent / target).exists()
        if anchor:
            text = (page.parent / target).read_text("utf-8").lower()
            headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_every_command_and_option_is_in_the_manual_and_the_api():
    manual = (ROOT / "docs" / "commands.md").read_text("utf-8")
    for name, command in main.commands.items():
        assert f"ggtools {name} " in manual
        assert callable(getattr(ggtools, name))
        for option in (each for each in command.params if each.opts[0].startswith("--")):
            assert (option.secondary_opts or option.opts)[0] in manual


def test_version_and_shell_completion(monkeypatch):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "ggtools", *arguments],
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    assert ggtools.__version__ in run("--version")
    assert f"## {ggtools.__version__}" in (ROOT / "CHANGELOG.md").read_text("utf-8")
    for name, value in {
        "_GGTOOLS_COMPLETE": "bash_complete",
        "COMP_WORDS": "ggtools convert --qu",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert "--quant" in run()
