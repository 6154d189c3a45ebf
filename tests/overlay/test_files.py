"""The program sees what it would under plain Python, and no real file changes."""

import os
import sqlite3
from contextlib import closing

import pytest


def test_standard_library(world):
    world.assert_like_plain_python("standard_library.py")


@pytest.mark.parametrize("tier", ["bare"])
def test_modules_imported_before_the_overlay(world):
    world.environment["IMPORTED_EARLY"] = "pathlib shutil tempfile tarfile glob subprocess tokenize sqlite3"
    world.assert_like_plain_python("standard_library.py")


@pytest.mark.parametrize("seed", ["1", "2"])
def test_random_calls(world, seed):
    world.assert_like_plain_python("random_calls.py", seed)


@pytest.mark.parametrize("tier", ["kernel", "landlock"])
def test_libraries_with_native_writers(world):
    for name in "h5py", "pandas", "PIL", "safetensors", "tensorboard", "tokenizers":
        pytest.importorskip(name)
    world.assert_like_plain_python("libraries.py")


@pytest.mark.parametrize("tier", ["landlock"])
def test_opencv_and_parquet(world):
    for name in "cv2", "pandas", "pyarrow":
        pytest.importorskip(name)
    world.assert_like_plain_python("""
        import cv2, numpy, pandas, pyarrow.parquet
        print(cv2.imwrite("a.png", numpy.zeros((2, 3), "uint8")), cv2.imread("a.png").shape)
        pandas.DataFrame({"x": [1]}).to_parquet("a.parquet")
        pyarrow.parquet.write_table(pyarrow.parquet.read_table("a.parquet"), "notes.txt")
        print(pandas.read_parquet("notes.txt"), pyarrow.parquet.ParquetFile("notes.txt").metadata.num_rows)
    """)


def test_existing_database(world):
    with closing(sqlite3.connect(world.project / "runs.db")) as database:
        database.executescript("create table t (x); insert into t values (1)")
    world.assert_like_plain_python("""
        import sqlite3
        with sqlite3.connect("runs.db") as database:
            database.execute("insert into t values (2)")
        print(sqlite3.connect("runs.db").execute("select * from t").fetchall())
    """)


def test_import_leaves_no_bytecode(world):
    assert world.rehearse("import helper; print(helper.VALUE)").output == "1\n"


def test_scratch_folder_does_not_repeat_files_in_a_walk(world):
    world.scratch_parent = world.project / "scratch"
    world.scratch_parent.mkdir()
    program = "import glob; open('new.ckpt', 'w'); print(glob.glob('**/*.ckpt', recursive=True))"
    assert world.rehearse(program).output == "['new.ckpt']\n"


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_file_in_shared_memory(world):
    path = f"/dev/shm/{world.root.name}"
    with open(path, "x") as file:
        file.write("old")
    try:
        if world.as_guest:
            os.chown(path, world.user, world.user)
        outcome = world.rehearse(f"open({path!r}, 'a').write(' new'); print(open({path!r}).read())")
        with open(path) as file:
            assert (outcome.output, file.read()) == ("old new\n", "old")
    finally:
        os.unlink(path)


@pytest.mark.parametrize("tier", ["user-mounts", "landlock"])
def test_read_only_file_is_the_programs_own_error(world):
    if os.geteuid() == 0 and not world.as_guest:
        pytest.skip("root may write anything")
    (world.project / "notes.txt").chmod(0o444)
    outcome = world.rehearse("open('notes.txt', 'w')")
    assert "PermissionError: [Errno 13] Permission denied: 'notes.txt'" in outcome.errors
    assert not outcome.said("inconclusive")


@pytest.mark.parametrize("program", ["open('absent')", "import os; os.mkdir('a'); open('a/absent')", "1 / 0"])
def test_own_bug_is_not_blamed_on_the_overlay(world, program):
    outcome = world.rehearse(program)
    assert outcome.status == 1
    assert not outcome.said("inconclusive")
