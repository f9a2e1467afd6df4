"""A release of a model that sees images has its projector."""

import ggtools
from ggtools.formats.projector import projector_beside


def test_the_projector_is_released_once_for_the_ladder(seeing, tmp_path):
    folder = seeing("idefics3").folder
    options = {"set": {"general.license": "mit"}, "tokens": 16}
    ggtools.release(folder, tmp_path, "q8_0", **options)
    text, other, projector = ggtools.release(folder, tmp_path, "q8_0,f16", **options).files
    assert projector.is_projector and projector.was_kept and not other.was_kept
    assert projector_beside(text.path) == projector.path
    assert ggtools.read_key(projector.path, "general.license") == "mit"
    card = (tmp_path / "README.md").read_text("utf-8")
    assert "image-text-to-text" in card and f"--mmproj {projector.path.name}" in card
