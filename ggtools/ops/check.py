"""`ggtools check`."""

from ggtools.arguments import public
from ggtools.checks.alone.checkup import examine
from ggtools.checks.alone.report import Checkup, Examination
from ggtools.checks.fixes import Fixes
from ggtools.checks.loading import REFUSED
from ggtools.errors import GGToolsError
from ggtools.files import LocalFile, StrPath
from ggtools.formats import gguf
from ggtools.formats.locate import locate, read_checkpoint
from ggtools.parallel import Progress, thread_count


def _is_meant_as_gguf(file: LocalFile) -> bool:
    start = file.read(0, min(len(gguf.MAGIC), file.size)).tobytes()
    return start == gguf.MAGIC or file.name.lower().endswith(".gguf")


def _is_the_files_fault(error: GGToolsError) -> bool:
    """A missing part is. Any other failure to read is this machine's."""
    return not isinstance(error.__cause__, OSError) or type(error.__cause__) is FileNotFoundError


@public
def check(
    file: StrPath, *, threads: int | None = None, progress: Progress | None = None
) -> Checkup:
    """Look for what spoils a GGUF file in use, without the model that it was made from.

    Args:
        file: A GGUF file from any converter, of any architecture.
        threads: How many threads work. By default, one for each core that the process may use.
        progress: Called, from any thread, with a stage's name, the work done and its total.

    Returns:
        A checkup, whether or not the file is `ok`: its `kind`, its `faults`, the commands that are
        their `fixes`, the checks that it `passed`, what went `unchecked`, `notes`, and the
        `perplexity`. A file that is cut short or malformed has that as its fault.

    Example:
        >>> checkup = ggtools.check("mini.gguf")  # Its weights are random.
        >>> checkup.ok, checkup.faults[0][:14]
        (False, 'the perplexity')
    """
    threads = thread_count(threads)
    place = locate(file)
    if not isinstance(place, LocalFile) or not _is_meant_as_gguf(place):
        raise GGToolsError(f"{file} is not a GGUF file, which is what `check` takes")
    exam = Examination(Fixes(str(file)))
    try:
        model = read_checkpoint(place)
    except GGToolsError as error:
        if not _is_the_files_fault(error):
            raise
        exam.fault(f"{REFUSED}{error}. Fetch or convert it again", exam.mend.convert())
        exam.unchecked.append("all else, as the file cannot be read")
        return exam.result("unreadable file")
    if model.files[0].name != place.name:
        exam.notes.append(f"llama.cpp must be given the first part, {model.files[0]}")
    return examine(model, exam, threads, progress)
