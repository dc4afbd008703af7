import codecs
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.core import text
from orchestrator.data import streams

WESTERN = bytes(set(range(32, 256)) - set(b"\x81\x8d\x8f\x90\x9d")).decode("cp1252")
# chardet takes bytes with many control characters for binary data, unless they begin with a byte order mark.
ANY = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufeff"))
PRINTABLE = st.text(
    st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff", include_characters="\t\n")
)


@given(ANY, st.sampled_from(["utf-8-sig", "utf-16"]))
def test_unicode_comes_back_whole(body, encoding):
    assert text.decode(f"k: {body}".encode(encoding)) == f"k: {body}"


@given(PRINTABLE)
def test_utf_8_needs_no_mark(body):
    assert text.decode(f"k: {body}".encode()) == f"k: {body}"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "body", ["k: 1\n", "name: café\n", "text,label\nGröße 5 €,a\n", "text,label\n这是中文句子,好\n"]
)
def test_utf_16_of_a_line_or_more_needs_no_mark(tmp_path, body, encoding):
    (tmp_path / "a.csv").write_bytes(body.encode(encoding))
    with streams.open_text(str(tmp_path / "a.csv")) as file:
        assert file.read() == text.decode(body.encode(encoding)) == body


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


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(("name", "pack"), [("big.csv", bytes), ("big.csv.gz", gzip.compress)])
def test_a_large_file_is_judged_by_its_first_accent_wherever_that_is(tmp_path, encoding, name, pack):
    body = "plain\n" * text.BLOCK + "café €\n"
    (tmp_path / name).write_bytes(pack(body.encode(encoding)))
    with streams.open_text(str(tmp_path / name)) as file:
        assert file.read() == body
