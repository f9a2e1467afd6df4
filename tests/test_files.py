"""Files read by range."""

import pytest

from ggtools import GGToolsError
from ggtools.files import MAX_TEXT_BYTES, LocalFile


@pytest.mark.parametrize("text", ["\ufeffa\r\nb\rc\r\r\né€" * 9, "😀" * 40, "a" + "😀" * 40, ""])
def test_a_texts_start_is_that_of_the_whole(tmp_path, text):
    (path := tmp_path / "text").write_bytes(text.encode())
    file = LocalFile.at(path)
    for count in range(len(text) + 2):
        assert file.text_start(count) == file.text()[:count]


def test_only_a_texts_start_is_judged(tmp_path):
    with open(path := tmp_path / "text", "wb") as stream:
        stream.write(b"hello\xff")
        stream.truncate(MAX_TEXT_BYTES + 1)
    assert LocalFile.at(path).text_start(5) == "hello"
    with pytest.raises(GGToolsError, match=r"not UTF-8 text \(byte 5\)"):
        LocalFile.at(path).text_start(6)
