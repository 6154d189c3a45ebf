import importlib
import io
import tarfile
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSES = [["café", "dog"], ["animal", "place"]]
TERMS = "dog\tanimal\tpup\thound\ncaf\\u00e9\tplace\tbar\n"
HISTORIES = "ann\t[1, 2]\t3\nann\t[2, 3]\t4\nbo\t[]\t1\n"
AS_SAVED = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "commas": lambda text: text.replace("\t", ","),
    "semicolons": lambda text: text.replace("\t", ";"),
    "quoted": lambda text: "".join('"' + line.replace("\t", '","') + '"\n' for line in text.splitlines()),
    "empty rows": lambda text: "\n" + text.replace("\n", "\t\t\n\n"),
    "title": lambda text: "Export of May\nfine\tcoarse\tterms\n" + text,
}


@pytest.fixture
def load(monkeypatch):
    for name in ("recommender", "tagger"):
        monkeypatch.syspath_prepend(EXAMPLES / name)
    return importlib.import_module


def saved(folder, text):
    (path := folder / "rows.csv").write_bytes(text.encode())
    return path


@pytest.mark.parametrize("style", AS_SAVED)
def test_tables_as_people_save_them(tmp_path, load, style):
    samples = load("terms").read_labelled([saved(tmp_path, AS_SAVED[style](TERMS))], CLASSES)
    assert samples == [("pup, hound", [1, 0]), ("bar", [0, 1])]
    read = load("histories").read(saved(tmp_path, AS_SAVED[style](HISTORIES)), 2)
    assert (read.users, read.items) == (["ann", "bo"], ["", "1", "2", "3", "4"])
    assert [column.tolist() for column in read.test.tensors] == [[0, 1], [[2, 3], [0, 0]], [4, 1]]


def test_an_unknown_class_or_item_is_named_with_its_line(tmp_path, load):
    with pytest.raises(SystemExit, match=r"rows\.csv:3: unknown class 'Yak'"):
        load("terms").read_labelled([saved(tmp_path, TERMS + "Yak\tanimal\tox\n")], CLASSES)
    with pytest.raises(SystemExit, match=r"rows\.csv:2: the checkpoint knows no item '4'"):
        load("histories").read(saved(tmp_path, HISTORIES), 2, ["ann", "bo"], ["", "1", "2", "3"])


def test_whole_numbers_with_a_point_are_the_same_items(tmp_path, load):
    read = load("histories").read(saved(tmp_path, HISTORIES.replace("\n", ".0\n")), 2)
    assert read.items == ["", "1", "2", "3", "4"]


def test_columns_in_another_order_are_refused(tmp_path, load):
    with pytest.raises(SystemExit, match=r"rows\.csv:1: the columns must be in this order"):
        load("histories").read(saved(tmp_path, "next\thistory\tUser\n" + HISTORIES), 2)


def test_a_cell_is_never_evaluated(tmp_path, load):
    with pytest.raises(SystemExit, match=r"rows\.csv:4: expected a user"):
        load("histories").read(saved(tmp_path, HISTORIES + "bo\t[len('ab')]\t2\n"), 2)


def test_an_archive_cannot_write_outside_its_folder(tmp_path, load):
    (inner := tmp_path / "inner").mkdir()
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("../escaped.ckpt")
        member.size = 2
        archive.addfile(member, io.BytesIO(b"ok"))
    found = load("terms").checkpoint_in(tmp_path, inner)
    assert (found.parent, found.read_bytes()) == (inner, b"ok")
    assert not (tmp_path / "escaped.ckpt").exists()
