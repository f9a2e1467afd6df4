"""What surrounds a run must not change its result: Numba's settings, caches and containers."""

import math
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ggtools import parallel
from ggtools.quant import jit
from tests.support.places import ROOT

ENCODE = """
import numpy as np
from ggtools.dtypes import DTYPES, F32
from ggtools.quant.codec import encode
values = np.random.default_rng(0).normal(size=(20, 256)).astype("f4")
print(encode(values.view("u1"), F32, DTYPES["Q4_0"]).tobytes().hex())
"""
HOSTILE = {
    "NUMBA_DISABLE_JIT": "1",
    "NUMBA_BOUNDSCHECK": "1",
    "NUMBA_OPT": "0",
    "NUMBA_CPU_NAME": "no-such-cpu",
    "NUMBA_DUMP_IR": "1",
    "NUMBA_NUM_THREADS": "many",
}


def run(folder, script=ENCODE, package=ROOT, **variables):
    """What a new process prints, and the kernels that it caches."""
    cache = folder / "cache"
    variables |= {"GGTOOLS_CACHE": str(cache), "PYTHONPATH": str(package)}
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout, {path.relative_to(cache): path.stat().st_size for path in cache.glob("*/*")}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return run(tmp_path_factory.mktemp("usual"))


def test_numbas_variables_change_nothing(tmp_path, usual):
    assert run(tmp_path, **HOSTILE) == usual


def test_numbas_file_changes_nothing(tmp_path, usual):
    (tmp_path / ".numba_config.yaml").write_text("disable_jit: 1\n")
    assert run(tmp_path) == usual


def test_a_programs_own_numba_is_neither_used_nor_changed(tmp_path, usual):
    script = f"import numba; numba.config.DISABLE_JIT = 1{ENCODE}assert numba.config.DISABLE_JIT"
    assert run(tmp_path, script) == usual


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs AVX2 code")
def test_avx2_code_gives_the_same_bytes(tmp_path, usual):
    printed, kernels = run(tmp_path, GGTOOLS_CPU="haswell")
    assert printed == usual[0]
    assert kernels.keys() != usual[1].keys()


def test_the_caches_key_covers_all_that_kernels_import(tmp_path):
    script = """
import importlib, pkgutil, sys, ggtools.quant.kernels as kernels
for each in pkgutil.iter_modules(kernels.__path__, "ggtools.quant.kernels."):
    importlib.import_module(each.name)
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("ggtools.")), sep="\\n")
"""
    imported = {Path(line) for line in run(tmp_path, script)[0].splitlines()}
    assert ROOT / "ggtools" / "dtypes.py" in imported
    assert imported <= set(jit.sources())
    assert all(path.is_file() for path in jit.sources())


def test_a_changed_source_gets_another_cache(tmp_path):
    script = "from ggtools.quant import jit; print(jit._cache_folder())"
    copy = shutil.copytree(ROOT / "ggtools", tmp_path / "ggtools")
    before = run(tmp_path, script, tmp_path)
    with open(copy / "dtypes.py", "a") as stream:
        stream.write("\n")
    assert run(tmp_path, script, tmp_path) != before


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 100000"}, 2),
        ("0::/a:b/c", {"a:b/c/cpu.max": "50000 100000", "a:b/cpu.max": "200000 100000"}, 0.5),
        ("3:cpuset:/a\n2:cpu,cpuacct:/docker/id\n0::/", version_1("cpu", "400000"), 4),
        ("3:cpuset:/a\n2:cpu:/", version_1("cpu", "-1") | version_1("cpu/a", "100000"), math.inf),
        (None, {}, math.inf),
    ],
)
def test_a_containers_quota_is_found(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert parallel.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("quota", "threads"), [(0.2, 1), (2.5, 3), (math.inf, 64)])
def test_default_threads_keep_to_the_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(parallel, "cpu_quota", lambda: quota)
    assert (parallel.thread_count(), parallel.thread_count(8)) == (threads, 8)
