import pytest

from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.text import read_text

CHINESE = ["番茄", "成熟", "未成熟", "半熟", "绿", "红果", "果串", "西红柿", "转色期", "一串"]
JAPANESE = ["トマト", "完熟", "未熟", "果房", "赤", "緑", "とまと", "葉", "茎"]
OTHER = ["", "a", "é", "grün", "转色", "томат", "토마토", "🍅", "+AGE-", "~{a~}"]
TEMPLATES = ["{}", "{}\r\n", "<name>{}</name>", "1 2 3 4 5 6 7 8 {} 0\n", "0 0.5\n" * 50_000 + "{}"]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", CHINESE),
        ("cp932", JAPANESE),
        *((encoding, CHINESE + JAPANESE + OTHER) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
    ],
)
def test_short_class_names_are_decoded(tmp_path, encoding, names):
    path = tmp_path / "classes.txt"
    for text in (template.format(name) for template in TEMPLATES for name in names):
        path.write_bytes(text.encode(encoding))
        assert read_text(path) == text


def test_utf8_content_overrides_a_stale_xml_declaration(tmp_path):
    text = '<?xml version="1.0" encoding="gbk"?><name>番茄</name>'
    (path := tmp_path / "a.xml").write_bytes(text.encode())
    assert read_text(path) == text


def test_missing_binary_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(TomatodetError, match="cannot read"):
        read_text(path := tmp_path / "a.txt")
    path.write_bytes(b"\x01\0\0\x02")
    with pytest.raises(TomatodetError, match="binary"):
        read_text(path)
    with pytest.raises(TomatodetError, match="over the limit"):
        read_text(path, max_bytes=3)
