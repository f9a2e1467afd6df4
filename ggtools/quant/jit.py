"""Compiles a kernel once for this CPU, and loads the machine code from then on.

Numba's own cache needs Numba imported and initialised, which takes longer than
converting a small model. So Numba only compiles: its optimised IR becomes an object
file in the user's cache folder, which later runs load with llvmlite alone.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from ggtools.errors import GGToolsError, file_errors

_ENTRY = "kernel"
_NUMBA_VARIABLES = ("NUMBA_", "VS_PROFILER")  # As numba/core/config.py reads them.
_NUMBA_FILE = ".numba_config.yaml"
_lock = threading.Lock()  # LLVM's global context is not thread-safe.
_loaded: dict[tuple[str, ...], Callable[..., int]] = {}
_engines: list[Any] = []  # An engine owns the memory that its code runs from.


def kernel(module: str, builder: str, *arguments: str) -> Callable[..., int]:
    """The function that `kernels.<module>.<builder>(*arguments)` describes.

    It takes and returns 64-bit integers, and runs without the GIL.
    """
    key = (module, builder, *arguments)
    if key not in _loaded:
        with _lock:
            if key not in _loaded:
                _loaded[key] = _load(_object_code(key))
    return _loaded[key]


@functools.cache
def _cpu() -> tuple[str, str]:
    """The CPU to compile for. Tests name an older one, as LLVM spells it."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if name := os.environ.get("GGTOOLS_CPU"):
        return name, ""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def has_feature(name: str) -> bool:
    return f"+{name}" in _cpu()[1].split(",")


def _target_machine() -> Any:
    name, features = _cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, opt=3, reloc=reloc, jit=True)


def sources() -> list[Path]:
    """The files that a kernel's code depends on. A test holds this to what compiling imports."""
    here = Path(__file__).parent
    ours = [*sorted(here.rglob("*.py")), here.parent / "dtypes.py", here.parent / "errors.py"]
    numba = importlib.util.find_spec("numba")  # Importing it, or its metadata, would be slow.
    return ours + ([Path(numba.origin).with_name("_version.py")] if numba and numba.origin else [])


@functools.cache
def _cache_folder() -> Path:
    """A folder that is specific to the kernels' source, the compiler and the CPU."""
    digest = hashlib.sha256(
        repr((llvmlite.__version__, llvm.get_process_triple(), _cpu())).encode()
    )
    for source in sources():
        with contextlib.suppress(FileNotFoundError):  # Numba's layout is not ours to rely on.
            digest.update(source.read_bytes())
    root = os.environ.get("GGTOOLS_CACHE") or platformdirs.user_cache_dir("ggtools")
    return Path(root, digest.hexdigest()[:16])


def _object_code(key: tuple[str, ...]) -> bytes:
    path = _cache_folder() / ("-".join(key) + ".bin")
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # The checksum also covers a file that another run is still writing.
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = _compile(*key) if _numba_is_as_installed() else _compile_apart(key)
    with contextlib.suppress(OSError):  # Without a cache, each run compiles.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _numba_is_as_installed() -> bool:
    """Numba's settings hold for a whole process. They are meant for the user's own code."""
    used_by_others = "numba" in sys.modules and "ggtools.quant.kernels" not in sys.modules
    variables = any(name.startswith((*_NUMBA_VARIABLES, "GGTOOLS_CPU")) for name in os.environ)
    return not (used_by_others or variables or os.path.exists(_NUMBA_FILE))


def _compile_apart(key: tuple[str, ...]) -> bytes:
    """Compile in a process that sees none of the user's settings for Numba."""
    import subprocess
    import tempfile

    environment = {k: v for k, v in os.environ.items() if not k.startswith(_NUMBA_VARIABLES)}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if "GGTOOLS_CPU" in os.environ:
        environment["NUMBA_CPU_NAME"], environment["NUMBA_CPU_FEATURES"] = _cpu()
    with file_errors("compile", "a kernel"), tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-m", __name__, *key],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise GGToolsError(f"cannot compile a kernel: {reason or done.returncode}")
        return Path(folder, _ENTRY).read_bytes()


def _compile(module: str, builder: str, *arguments: str) -> bytes:
    import numba

    source = importlib.import_module(f"ggtools.quant.kernels.{module}")
    function = getattr(source, builder)(*arguments)
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy", forceinline=True)(function)

    ir = llvm.parse_assembly(compiled.inspect_llvm())
    ir.get_function(compiled.native_name).name = _ENTRY
    for each in (*ir.functions, *ir.global_variables):
        if not each.is_declaration and each.name != _ENTRY:
            each.linkage = "internal"
    machine = _target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(ir, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    needed = [f.name for f in ir.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if needed:
        raise RuntimeError(f"kernel {builder} may not allocate or raise, but calls {needed}")
    return bytes(machine.emit_object(ir))


def _load(code: bytes) -> Callable[..., int]:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    address = engine.get_function_address(_ENTRY)

    @functools.cache
    def with_arity(count: int) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * count)(address)

    return lambda *values: with_arity(len(values))(*values)


if __name__ == "__main__":
    Path(_ENTRY).write_bytes(_compile(*sys.argv[1:]))
