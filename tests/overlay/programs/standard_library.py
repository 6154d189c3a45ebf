"""Writes through the standard library, and prints what it then sees."""

import glob
import gzip
import importlib
import io
import logging
import mmap
import multiprocessing
import os
import pickle
import shelve
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from multiprocessing import shared_memory
from pathlib import Path


def show_tree():
    print(
        sorted(os.path.join(folder, name) for folder, _, files in os.walk(".") for name in files if "pyc" not in name)
    )


def attempt(function, *args):
    try:
        print(function(*args))
    except OSError as error:
        print(type(error).__name__, error)


def files():
    with open("notes.txt", "a") as file:
        file.write("more\n")
    with open("notes.txt", "r+") as file:
        file.write("NEW")
        print(file.name, isinstance(file.buffer.raw, io.FileIO))
    with io.FileIO("raw.bin", "w") as raw:
        raw.write(b"raw")
    Path("latest").write_text("through a link")
    Path("outside/results.txt").write_text("outside")
    with open("data/a.csv", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0:1] = b"y"
    for name in "notes.txt", "raw.bin", "checkpoints/best.pt", "../elsewhere/results.txt", "data/a.csv":
        print(Path(name).read_text(), os.path.getsize(name))
    os.chmod("helper.py", 0o600)
    os.utime("helper.py", (1, 1))
    os.link("helper.py", "hard.py")
    os.truncate("hard.py", 0)
    print(oct(os.stat("helper.py").st_mode), os.path.getsize("helper.py"), pickle.loads(pickle.dumps(open)) is open)
    attempt(open, "notes.txt", "x")
    attempt(open, "absent/file", "w")
    attempt(os.rmdir, "checkpoints")
    attempt(os.mkdir, "data")
    attempt(os.rename, "absent", "notes.txt")


def folders():
    shutil.copytree("checkpoints", "copy")
    os.rename("checkpoints", "backup")
    os.makedirs("checkpoints/new")
    print(os.listdir("checkpoints"), os.path.exists("latest"), sorted(glob.glob("**/*.pt", recursive=True)))
    shutil.move("backup/old", "../elsewhere")
    os.replace("notes.txt", "checkpoints/best.pt")
    shutil.rmtree("data")
    print(Path("latest").read_text(), sorted(map(str, Path("outside").rglob("*"))), os.listdir(b"backup"))
    os.makedirs("runs/1")
    os.chdir("runs/1")
    Path("log").write_text("log")
    os.symlink("../../helper.py", "link")
    print(os.getcwd(), Path("link").resolve(), Path("link").read_text(), sorted(os.listdir("../..")), flush=True)
    subprocess.run([sys.executable, "-c", "import os; print(os.getcwd(), open('log').read())"], check=True)
    os.chdir("../..")
    Path(os.path.expanduser("~/.cache/other/kept.txt")).unlink()


def formats():
    with gzip.open("a.gz", "wt") as file:
        file.write("zipped")
    with tarfile.open("a.tar", "w") as tar:
        tar.add("copy")
    shutil.unpack_archive("a.tar", "unpacked")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.gz")
    with shelve.open("shelf") as shelf:
        shelf["key"] = zipfile.ZipFile("a.zip").namelist()
    with shelve.open("shelf") as shelf:
        print(shelf["key"])
    logging.basicConfig(filename="train.log")
    logging.warning("logged")
    with sqlite3.connect("runs.db") as database:
        database.executescript("pragma journal_mode=wal; create table t (x); insert into t values (7)")
    print(sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select * from t").fetchall())
    print(Path("train.log").read_text())


def temporary_files():
    earlier = Path(tempfile.gettempdir(), "earlier.txt")
    earlier.write_text(earlier.read_text() + " and later")
    with tempfile.NamedTemporaryFile(dir=".") as file, tempfile.TemporaryDirectory() as folder:
        shutil.copy2(earlier, folder)
        print(os.listdir(folder), earlier.read_text(), os.path.exists(file.name))
    print(os.path.exists(folder), os.path.exists(file.name))


def code_and_children():
    os.mkdir("generated")
    Path("generated/made.py").write_text("print('generated', flush=True)")
    importlib.import_module("generated.made")
    subprocess.run([sys.executable, "made.py"], cwd="generated", check=True)
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.apply(Path(method).write_text, ["from a child"])
        print(Path(method).read_text())
    with multiprocessing.Manager() as manager:
        print(manager.list([1]))
    block = shared_memory.SharedMemory(create=True, size=1)
    block.buf[0] = 5
    again = shared_memory.SharedMemory(block.name)
    print(again.buf[0])
    block.unlink()


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    for part in files, folders, formats, temporary_files, code_and_children:
        part()
        show_tree()
