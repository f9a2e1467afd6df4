"""`dump` on a terminal."""

import numpy as np

import ggtools
from tests.cli.screen import on_screen
from tests.support.files import cli
from tests.support.marks import posix_only

pytestmark = posix_only


def rows(text):
    return [" ".join(line.split()) for line in text.partition("tensors (")[2].splitlines()[2:]]


def test_only_tensors_of_one_shape_are_folded(out):
    tensors = {f"blk.{n}.up": np.zeros(8 if n in (3, 4, 10) else 4, "f4") for n in range(12)}
    tensors["blk.11.up"] = np.zeros(2, "f4")
    for layer, count in enumerate([2, 3, 3]):
        tensors |= {f"blk.{layer}.experts.{n}.w": np.zeros(1, "f4") for n in range(count)}
    ggtools.save(out, tensors | {"head": np.zeros(1, "f4")})
    assert rows(on_screen("dump", out))[:6] == [
        "blk.*.up 4 F32 16 0-2,5-9",
        "blk.*.up 8 F32 32 3-4,10",
        "blk.11.up 2 F32 8",
        "blk.*.experts.*.w 1 F32 4 0 x 0-1; 1-2 x 0-2",
        "head 1 F32 4",
        "repeated layers are folded; --all lists the 21 tensors",
    ]


def test_only_tensors_of_one_type_are_folded(model):
    shown = rows(on_screen("dump", model))
    assert "blk.*.attn_q.weight 256 x 256 Q4_K 36,864 0-1" in shown
    assert [row.split()[4] for row in shown if "ffn_down" in row] == ["Q4_K", "Q6_K"]


def test_a_pipe_all_and_stats_list_every_tensor(model):
    piped = cli("dump", model).out
    assert len(rows(piped)) == len(ggtools.dump(model).tensors)
    assert on_screen("dump", model, "--all") == piped
    assert len(rows(on_screen("dump", model, "--stats"))) == len(rows(piped))


def test_values_are_cut_to_the_screen(model):
    assert max(map(len, cli("dump", model).out.splitlines())) > 100
    assert max(map(len, on_screen("dump", model, columns=100).splitlines())) == 100
