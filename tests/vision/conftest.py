from functools import cache
from typing import NamedTuple

import pytest

import ggtools
from tests.vision import support


class Seeing(NamedTuple):
    model: object
    folder: object
    text: object
    projector: object


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A case's model, its folder and its files in F32, made once. Do not change them."""

    @cache
    def get(case):
        place = tmp_path_factory.mktemp("seeing")
        model = support.make_model(case)
        folder = support.save_model(place / "model", case, model)
        files = ggtools.convert(folder, place / "out.gguf", "f32", mmproj="f32").files
        return Seeing(model, folder, *(file.path for file in files))

    return get
