"""Other executors, and Dask clusters on loopback."""

import concurrent.futures
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import ggtools
from ggtools.files import LocalFile
from ggtools.pipeline import cluster as clusters
from ggtools.pipeline import dispatch, execute
from tests.support import oracles
from tests.support.files import change_json
from tests.support.places import MINI


@pytest.mark.parametrize("case", ["qwen3.5-moe", "gpt-oss", "gemma2"])
def test_any_executor_gives_the_same_bytes(tiny, out, case):
    ggtools.convert(tiny(case), threaded := out.with_name("threaded.gguf"), "q4_k")
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        ggtools.convert(tiny(case), out, "q4_k", executor=pool)
    assert out.read_bytes() == threaded.read_bytes()


@pytest.fixture
def cluster(tmp_path):
    """Two workers, each a process."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    distributed = oracles.library("distributed")
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


def assert_fails(executor, out, words, source=MINI, **options):
    with pytest.raises(ggtools.GGToolsError, match=words):
        ggtools.convert(source, out, "q4_k", executor=executor, **options)
    assert not list(out.parent.iterdir())


def test_dask_gives_the_same_bytes_when_a_worker_is_killed(cluster, out, tmp_path):
    psutil = oracles.library("psutil")
    source = oracles.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    ggtools.convert(source, threaded := tmp_path / "threaded.gguf", "q4_k")
    victims = [cluster.workers[0].pid]

    def kill_midway(_, done, total):
        if victims and done > total / 3:
            psutil.Process(victims.pop()).kill()

    with clusters.connect(cluster.scheduler_address) as executor:
        ggtools.convert(source, out, "q4_k", executor=executor, progress=kill_midway)
    assert not victims
    assert out.read_bytes() == threaded.read_bytes()
    command = [sys.executable, "-m", "ggtools", "convert", MINI, out, "--force", "--verify"]
    subprocess.run([*command, "--scheduler", cluster.scheduler_address], check=True)


def test_a_worker_needs_this_very_ggtools(cluster, out, tmp_path):
    def use(folder):
        for name in [name for name in sys.modules if name.startswith("ggtools")]:
            del sys.modules[name]
        if folder:
            sys.path.insert(0, str(folder))
        else:
            sys.modules["ggtools"] = None

    def copy(name):
        return shutil.copytree(Path(ggtools.__file__).parent, tmp_path / name / "ggtools")

    with cluster.get_client() as client:
        client.run(use, None)
        assert_fails(client.get_executor(), out, "a worker lacks ggtools")

        (copy("released") / "pipeline" / "parcels.py").unlink()
        client.run(use, tmp_path / "released")
        assert_fails(client.get_executor(), out, "another version")

        with open(copy("edited") / "quant" / "mixes.py", "a") as stream:
            stream.write("\n")
        client.run(use, tmp_path / "edited")
        assert_fails(client.get_executor(), out, "has another version")

        for file in copy("windows").rglob("*.py"):
            file.write_bytes(file.read_bytes().replace(b"\r", b"").replace(b"\n", b"\r\n"))
        client.run(use, tmp_path / "windows")
        ggtools.convert(MINI, out, executor=client.get_executor())


@pytest.mark.parametrize(
    ("lost", "words"), [("workers", "no workers"), ("all", "scheduler|no workers")]
)
def test_a_lost_cluster_is_an_error(cluster, out, monkeypatch, lost, words):
    monkeypatch.setattr(clusters, "WORKER_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(clusters, "_CONNECT_SECONDS", 2)
    monkeypatch.setattr(dispatch, "_FEWEST_IN_FLIGHT", 1)
    first = threading.Lock()

    def lose(*_):
        if first.acquire(blocking=False):
            cluster.scale(0)
            cluster.sync(cluster._correct_state)
            if lost == "all":
                cluster.close()

    with clusters.connect(cluster.scheduler_address) as executor:
        assert_fails(executor, out, words, progress=lose)


def test_a_reply_that_dask_drops_as_its_worker_dies_is_asked_for_again(cluster, out, monkeypatch):
    distributed = oracles.library("distributed")
    fetch = distributed.Future._result
    lost = []

    async def fetch_then_lose(future, raiseit=True):
        result = await fetch(future, raiseit)
        if not lost:
            lost.append(future.key)
            future._state.lose()
        return result

    monkeypatch.setattr(distributed.Future, "_result", fetch_then_lose)
    with clusters.connect(cluster.scheduler_address) as executor:
        ggtools.convert(MINI, out, "q4_k", executor=executor)
    assert lost
    ggtools.convert(MINI, threaded := out.with_name("threaded.gguf"), "q4_k")
    assert out.read_bytes() == threaded.read_bytes()


def test_a_killed_scheduler_is_one_error(out, tmp_path):
    oracles.library("distributed")
    script = """
import distributed, os, sys, time
options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
cluster = distributed.LocalCluster(n_workers=1, local_directory=sys.argv[1], **options)
print(cluster.scheduler_address, flush=True)
while not cluster.scheduler.tasks:
    time.sleep(0.001)
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as host:
        command = [sys.executable, "-m", "ggtools", "convert", MINI, out, "--scheduler"]
        address = host.stdout.readline().decode().strip()
        done = subprocess.run([*command, address], capture_output=True, text=True, check=False)
        host.kill()
    assert (done.returncode, list(out.parent.iterdir())) == (2, [])
    assert "scheduler" in done.stderr
    assert "Traceback" not in done.stderr


def test_tasks_in_flight_follow_the_clusters_size(out, tmp_path, monkeypatch):
    monkeypatch.setattr(execute, "_REMOTE_TASK_WEIGHTS", 1)
    distributed = oracles.library("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    submitted, at_each_result = [], []
    with distributed.Client(
        n_workers=7, threads_per_worker=5, processes=False, protocol="tcp", **options
    ) as client:
        executor = client.get_executor()
        submit = executor.submit
        executor.submit = lambda *arguments: submitted.append(1) or submit(*arguments)
        ggtools.convert(
            MINI, out, executor=executor, progress=lambda *_: at_each_result.append(len(submitted))
        )
    assert at_each_result[0] == 70


class Elsewhere(concurrent.futures.Executor):
    """A worker that finds `copy` where we have `original`."""

    def __init__(self, original=b"", copy=b""):
        self.original, self.copy = os.fsencode(original), os.fsencode(copy)

    def submit(self, function, *arguments):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        future, stat, opened = concurrent.futures.Future(), os.stat, open

        def there(path):
            return self.copy if os.fsencode(path) == self.original else path

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "stat", lambda path, **more: stat(there(path), **more))
            patch.setattr(
                "ggtools.files.open", lambda path, mode: opened(there(path), mode), raising=False
            )
            try:
                future.set_result(function(*arguments))
            except ggtools.GGToolsError as error:
                future.set_exception(error)
        return future


def test_a_worker_may_have_a_copy_but_no_other_file(out, tmp_path):
    original, copy = MINI / "model.safetensors", tmp_path / "copy"
    worker, data = Elsewhere(original, copy), bytearray(original.read_bytes())
    assert_fails(worker, out, "the worker on .* cannot read")
    copy.write_bytes(data + b" ")
    assert_fails(worker, out, "not the same file")

    data[len(data) // 2 & ~1] ^= 1
    copy.write_bytes(data)
    shutil.copystat(original, copy)
    assert_fails(worker, out, "not the same file")

    shutil.copyfile(original, copy)
    ggtools.convert(MINI, out, "q4_k", executor=worker)
    ggtools.convert(MINI, threaded := tmp_path / "threaded.gguf", "q4_k")
    assert out.read_bytes() == threaded.read_bytes()


def make_awq(folder):
    """Replace the projections by random AWQ weights."""
    files, random = oracles.library("safetensors.numpy"), np.random.default_rng(0)
    path = folder / "model.safetensors"
    tensors = {name: tensor.array() for name, tensor in ggtools.open(path).tensors.items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(name).shape
        parts = {
            "qweight": random.integers(0, 1 << 31, (inputs, outputs // 8), np.int32),
            "qzeros": random.integers(0, 1 << 31, (inputs // 128, outputs // 8), np.int32),
            "scales": random.uniform(0.001, 0.002, (inputs // 128, outputs)).astype(np.float16),
        }
        tensors |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    files.save_file(tensors, path)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    change_json(folder / "config.json", quantization_config=settings)


@pytest.mark.parametrize("options", [{"executor": Elsewhere()}, {"threads": 64}])
def test_a_transposed_matrix_is_read_once(sample, out, monkeypatch, options):
    make_awq(sample)
    ggtools.convert(sample, alone := out.with_name("alone.gguf"), "q4_k", threads=1)
    counts, read = [], LocalFile.read

    def counting(file, offset, count):
        counts.append(count)
        time.sleep(0.005)
        return read(file, offset, count)

    monkeypatch.setattr(LocalFile, "read", counting)
    # As in a large model, a matrix takes many tasks and fills the cache.
    monkeypatch.setattr(execute, "_REMOTE_TASK_WEIGHTS", 1)
    monkeypatch.setattr(execute, "CHUNK_WEIGHTS", 1)
    monkeypatch.setattr("ggtools.transposing._Recent.MOST_BYTES", 0)
    ggtools.convert(sample, out, "q4_k", **options)
    assert out.read_bytes() == alone.read_bytes()
    assert sum(counts) < 1.3 * sum(path.stat().st_size for path in sample.iterdir())
