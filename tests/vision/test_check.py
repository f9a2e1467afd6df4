"""`check` and `repair` on a projector."""

import ggtools
from tests.support.files import assert_refused, cli


def test_a_projector_passes_until_it_lacks_a_key(seeing, out):
    made = seeing("gemma4")
    checkup = ggtools.check(made.projector)
    assert (checkup.kind, checkup.faults) == ("projector", ())
    ggtools.edit(made.projector, out, remove=["clip.vision.patch_size"])
    assert "patch_size is missing" in ggtools.check(out).faults[0]
    assert ggtools.verify(made.folder, out).fixes[0].startswith("ggtools convert ")
    assert_refused(cli("repair", out, "--in-place", "--from", made.folder), "ggtools convert")
