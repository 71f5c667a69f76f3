import pytest

from expspec.core.text import closest, decode, display_path, join_words, open_text, pluralize


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_one_text(tmp_path, encoding, line_end):
    (tmp_path / "a").write_bytes(content := f"aé{line_end}🎉".encode(encoding))
    with open_text(tmp_path / "a") as file:
        assert decode(content) == file.read() == "aé\n🎉"


def test_another_encoding_is_not_guessed():
    with pytest.raises(UnicodeDecodeError):
        decode("café".encode("cp1252"))


def test_words_for_messages():
    assert [pluralize(1, "row"), pluralize(4041, "row"), pluralize(2, "copy", "copies")] == [
        "1 row",
        "4,041 rows",
        "2 copies",
    ]
    assert [join_words(""), join_words("a"), join_words("abc"), join_words("abc", most=2)] == [
        "",
        "a",
        "a, b or c",
        "a, b and 1 more",
    ]
    assert [closest("h10O", ["H100", "T4"]), closest("zebra", ["H100"])] == ["H100", None]


def test_a_path_is_shown_as_it_would_be_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [display_path(tmp_path / "a/b"), display_path("../c")] == ["a/b", str(tmp_path.parent / "c")]
