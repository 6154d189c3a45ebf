"""Makes random calls on a few names that collide, and prints each result and the tree."""

import os
import random
import shutil
import sys
from pathlib import Path

generator = random.Random(int(sys.argv[1]))
FOLDERS = ["", "", "checkpoints/", "checkpoints/old/", "data/", "new/", "outside/"]
NAMES = ["checkpoints", "old", "data", "new", "best.pt", "1.pt", "a.csv", "notes.txt", "latest", "results.txt"]


def append(path, _):
    with open(path, "a") as file:
        file.write("+")


CALLS = {
    "write": lambda path, other: Path(path).write_text(other),
    "append": append,
    "read": lambda path, _: Path(path).read_text(),
    "list": lambda path, _: sorted(os.listdir(path)),
    "mkdir": lambda path, _: os.mkdir(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "unlink": lambda path, _: os.unlink(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": os.rename,
    "symlink": lambda path, other: os.symlink(other, path),
}


def tree(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry)
        elif entry.is_dir():
            yield entry.path, list(tree(entry.path))
        elif entry.name != "main.py":
            yield entry.path, Path(entry).read_text()


for _ in range(400):
    name = generator.choice([*CALLS, "mkdir", "rename", "rename"])
    paths = [generator.choice(FOLDERS) + generator.choice(NAMES) for _ in range(2)]
    try:
        result = CALLS[name](*paths)
    except OSError:
        result = "refused"
    print(name, paths, result, list(tree(".")), list(tree("../elsewhere")))
