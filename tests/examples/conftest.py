"""Small data in each example's format, and a BERT that needs no download."""

import gzip
import struct

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

KINDS = {"dog": "animal", "cat": "animal", "oak": "plant", "ivy": "plant"}


@pytest.fixture
def digits(tmp_path):
    pictures, labels = load_digits(return_X_y=True)
    (folder := tmp_path / "digits").mkdir()
    for split, rows in (("train", slice(600)), ("t10k", slice(600, 700))):
        for kind, values in (("images", pictures[rows].reshape(-1, 8, 8) * 15), ("labels", labels[rows])):
            header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            (folder / f"{split}-{kind}.gz").write_bytes(gzip.compress(header + values.astype("uint8").tobytes()))
    return folder


@pytest.fixture
def histories(tmp_path):
    """Each user takes the items in turn."""
    rows = (
        f"u{user}\t[{(user + turn) % 40}, {(user + turn + 1) % 40}]\t{(user + turn + 2) % 40}\n"
        for user in range(40)
        for turn in range(8)
    )
    (path := tmp_path / "histories.tsv").write_text("".join(rows))
    return path


@pytest.fixture
def discs(tmp_path):
    random, (rows, columns) = np.random.default_rng(0), np.mgrid[:16, :16]
    for kind in ("images", "masks"):
        (tmp_path / "discs" / kind).mkdir(parents=True)
    for index in range(32):
        mask = np.hypot(rows - random.integers(5, 11), columns - random.integers(5, 11)) < 5
        for kind, values in (("images", 100 * mask + random.integers(150, size=(16, 16))), ("masks", 255 * mask)):
            Image.fromarray(values.astype("uint8")).save(tmp_path / "discs" / kind / f"{index}.png")
    return tmp_path / "discs"


@pytest.fixture
def terms(tmp_path):
    (folder := tmp_path / "terms").mkdir()
    (folder / "classes.csv").write_text("".join(f"{fine}\t{coarse}\n" for fine, coarse in KINDS.items()))
    rows = "".join(
        "\t".join([fine, coarse, *[fine] * count]) + "\n" for fine, coarse in KINDS.items() for count in (1, 2, 3)
    )
    for name, times in (("train-1.csv", 4), ("train-2.csv", 4), ("val.csv", 1)):
        (folder / name).write_text(rows * times)
    return folder


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from transformers import BertConfig, BertModel, BertTokenizer, set_seed

    set_seed(0)
    folder, words = tmp_path_factory.mktemp("bert"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", *KINDS]
    BertTokenizer(vocab={word: code for code, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return folder
