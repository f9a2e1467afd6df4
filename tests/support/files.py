"""Helpers that change model files with the reference libraries, and run our command."""

import json
from dataclasses import dataclass

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, about bfloat16)
import numpy as np
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from ggtools.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments):
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    return Result(result.exit_code, result.stdout, result.stderr)


def assert_refused(result, *words):
    assert result.status == 2, result
    assert result.err.count("error:") == 1, result
    for word in words:
        assert word in result.err, result


def change_json(path, change=None, **values):
    data = json.loads(path.read_text("utf-8")) if path.exists() else {}
    data |= values
    if change:
        change(data)
    path.write_text(json.dumps(data, ensure_ascii=False), "utf-8")


def change_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    save_file(change(tensors) or tensors, path, {"format": "pt"})


def read_gguf(path):
    """By the gguf package: {key: (value, types)} and {name: (data, type)}."""
    reader = gguf.GGUFReader(path)
    keys = {
        k: (f.contents(), f.types) for k, f in reader.fields.items() if not k.startswith("GGUF.")
    }
    return keys, {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}


def gguf_values(path):
    return {key: value for key, (value, _) in read_gguf(path)[0].items()}


def write_gguf(path, keys, tensors):
    keys = dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture")[0])
    for key, (value, types) in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, types[0], types[-1] if len(types) > 1 else None)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Broken:
    """A GGUF file's contents, to be changed and saved again."""

    def __init__(self, path):
        self.keys, self.tensors = read_gguf(path)

    def set(self, key, change):
        value, types = self.keys[key]
        self.keys[key] = change(value) if callable(change) else change, types

    def alter(self, name, change):
        """Change a tensor's stored rows, whatever their type."""
        data, kind = self.tensors[name]
        changed = change(data)
        self.tensors[name] = data if changed is None else changed, kind

    def save(self, path):
        return write_gguf(path, self.keys, self.tensors)


def set_value(folder, value, name="model.layers.1.mlp.up_proj.weight", where=(3, 5)):
    change_weights(folder, lambda tensors: tensors[name].__setitem__(where, value))
