import codecs
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core import text
from orchestrator.data import streams

WESTERN = bytes(set(range(32, 256)) - set(b"\x81\x8d\x8f\x90\x9d")).decode("cp1252")
ANY = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufeff"))


@given(ANY, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]))
def test_unicode_comes_back_whole(body, encoding):
    assert text.decode(f"k: {body}".encode(encoding)) == f"k: {body}"


@given(ANY)
def test_a_mark_says_which_utf_16_it_is(body):
    assert text.decode(codecs.BOM_UTF16_BE + f"中{body}".encode("utf-16-be")) == f"中{body}"


@given(st.text(WESTERN))
def test_what_is_not_utf_8_is_windows_1252(body):
    assert text.decode(f"café {body}".encode("cp1252")) == f"café {body}"


@pytest.mark.parametrize("data", [b"a: \x81\xe9", "a: 1".encode("utf-32"), b"\xff\xfea"])
def test_other_bytes_are_refused(data):
    with pytest.raises(UnicodeError):
        text.decode(data)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize(("name", "pack"), [("big.csv", bytes), ("big.csv.gz", gzip.compress)])
def test_a_large_file_is_judged_by_its_first_accent_wherever_that_is(tmp_path, encoding, name, pack):
    body = "plain\n" * text.BLOCK + "café €\n"
    (tmp_path / name).write_bytes(pack(body.encode(encoding)))
    with streams.open_text(str(tmp_path / name)) as file:
        assert file.read() == body


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("sentence", ["これは日本語の長い文章です", "นี่คือประโยคภาษาไทยที่ยาวมาก"])
def test_utf_16_without_a_mark_is_read_also_where_little_of_it_is_latin(tmp_path, sentence, encoding):
    body = "text,label\n" + f"{sentence * 50},1\n" * 20
    (tmp_path / "a.csv").write_bytes(body.encode(encoding))
    with streams.open_text(str(tmp_path / "a.csv")) as file:
        assert file.read() == body
