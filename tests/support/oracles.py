"""The programs and libraries that judge us. In CI a missing one fails; elsewhere it skips."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support import fast
from tests.support.places import LLAMA_BUILD, LLAMA_SOURCE, OLDER_LLAMA, OLLAMA


def unavailable(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing; tests/run.py installs it")
    pytest.skip(f"{what} is missing; tests/run.py installs it")


def linux_only(what):
    """Elsewhere it skips even in CI, since tests/run.py does not install it there."""
    if sys.platform != "linux":
        pytest.skip(f"{what} is installed only on Linux")


def library(name):
    fast.skip_if_enabled("an oracle")
    try:
        return importlib.import_module(name)
    except ImportError:
        return unavailable(name)


def _program_in(home, name):
    fast.skip_if_enabled("an oracle")
    folders = home / "bin", home / "bin" / "Release", home / "Library" / "bin"
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def program(name):
    """Ollama, or one of current llama.cpp's programs. The PATH is not used: its age is unknown."""
    if name == "ollama":
        linux_only("Ollama")
        return _program_in(OLLAMA, name) or unavailable("Ollama, which needs conda,")
    needs = "cmake and a C++ compiler"
    return _program_in(LLAMA_BUILD, name) or unavailable(f"{name}, whose build needs {needs},")


def older_program(name):
    """One of llama.cpp b9222's, from conda-forge. It multiplies batches in float32."""
    linux_only("llama.cpp b9222")
    return _program_in(OLDER_LLAMA, name) or unavailable(f"b9222's {name}, which needs conda,")


def run(name, *arguments):
    """`name` is a program's name, or its path."""
    command = [name if os.path.isabs(name) else program(name), *map(str, arguments)]
    done = subprocess.run(command, input=b"", capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done


def llama_cpp_source():
    fast.skip_if_enabled("an oracle")
    return LLAMA_SOURCE if LLAMA_SOURCE.is_dir() else unavailable("llama.cpp's source")


def converter_command(folder, output, outtype):
    script = llama_cpp_source() / "convert_hf_to_gguf.py"
    return [
        sys.executable,
        str(script),
        str(folder),
        "--outfile",
        str(output),
        "--outtype",
        outtype,
    ]


def their_conversion(folder, output, outtype="f32"):
    done = subprocess.run(
        converter_command(folder, output, outtype), capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return output


def llama_ids(model, text, bos=False):
    flags = ["--ids", "--no-escape", "--log-disable"]
    if not bos:
        flags.append("--no-bos")
    with tempfile.TemporaryDirectory() as folder:
        prompt = Path(folder, "prompt.txt")  # On Windows, standard input would lose each CR.
        prompt.write_bytes(text.encode())
        return json.loads(run("llama-tokenize", "-m", model, "-f", prompt, *flags).stdout)


def llama_logits(model, text, context=256, results="llama-results"):
    """The ids that llama.cpp makes of a text, and its logits for them.

    It computes in float32, but rounds the inputs of any weight that is not F32.
    """
    with tempfile.TemporaryDirectory() as folder:
        prompt, out = Path(folder, "prompt.txt"), Path(folder, "out.gguf")
        # llama-results aborts at some lengths, where its buffer lacks padding.
        for ending in ("", " a", " a a", " a a a"):
            prompt.write_bytes((text + ending).encode())
            flags = ["-c", context, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
            try:
                run(results, "-m", model, "-bf", prompt, "-o", out, *flags)
                break
            except AssertionError as error:
                if "obj_new" not in str(error):
                    raise
        found = {t.name: np.array(t.data) for t in gguf.GGUFReader(out).tensors}
    ids = found["tokens"].ravel().tolist()
    return ids, found["logits"].reshape(len(ids), -1)


def decoded_by_llama_cpp(model):
    """A copy with llama.cpp's own reading of every weight, as F32."""
    copy = model.with_name(f"decoded-{model.name}")
    run("llama-quantize", "--allow-requantize", model, copy, "f32", 1)
    return copy


def llama_completion(model, prompt, count, *flags):
    """llama.cpp prints from a thread that it does not wait for (common/log.cpp), so on a busy
    machine the end can be lost. Its timings come last, and show that nothing was.
    """
    usual = ["-n", count, "-no-cnv", "--no-display-prompt", "-c", 256]
    for _ in range(20):
        done = run("llama-completion", "-m", model, "-p", prompt, *usual, *flags)
        if b"total time" in done.stderr:
            return done
    raise AssertionError("llama-completion never finished its log")


def llama_text(model, prompt, count):
    return llama_completion(model, prompt, count, "--temp", 0, "-t", 2).stdout.decode()


def load_in_transformers(folder):
    torch, transformers = library("torch"), library("transformers")
    wrapped = "text_config" in json.loads(Path(folder, "config.json").read_text())
    loader = (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model


def transformers_logits(model, ids):
    torch = library("torch")
    model = load_in_transformers(model) if isinstance(model, str | Path) else model
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([ids])).logits[0].numpy()


def hub_model(name):
    """A real model's folder, from the hub's cache."""
    fast.skip_if_enabled("an oracle")
    import huggingface_hub

    try:
        files = ["*.json", "*.safetensors", "merges.txt"]
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")
        )
    except Exception as error:
        return unavailable(f"{name} ({type(error).__name__})")


def tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def dequantize(data, dtype):
    """The gguf package's reading of a quantized array."""
    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType[dtype.name])
