"""Turns sentences into vectors with a pretrained model, and writes them to vectors.npy. Nothing is trained.

`--data` has a sentence on each line. If each starts with a class and a tab, the last fifth is classified by its
nearest neighbours among the rest.
"""

import functools
from collections import Counter
from pathlib import Path

import numpy as np
import runs
import tables
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

from crosstrain.data import LengthBucketSampler, collate

NEIGHBOURS = 10


def read_sentences(path: Path) -> tuple[list[str], list[str]]:
    """The classes are empty if the file has none."""
    lines = enumerate(tables.read_text(path).split("\n"), 1)
    rows = [tables.Row(path, number, line.strip().split("\t", 1)) for number, line in lines if line.strip()]
    if not rows:
        raise SystemExit(f"{path}: there are no sentences")
    if 2 * sum(len(row.cells) == 2 for row in rows) <= len(rows):
        return [" ".join(row.cells) for row in rows], []
    for row in rows:
        if len(row.cells) == 1:
            row.refuse("the other lines have a class and a tab before the sentence, and this one has not")
    return [row.cells[1] for row in rows], [row.cells[0].strip().casefold() for row in rows]


@torch.no_grad()
def encode(sentences: list[str], name: str, device: torch.device, batch_size: int) -> Tensor:
    model = AutoModel.from_pretrained(name).to(device).eval()
    tokens = AutoTokenizer.from_pretrained(name)(sentences, truncation=True, max_length=512)["input_ids"]
    samples = [{"row": row, "ids": torch.tensor(ids), "mask": torch.ones(len(ids))} for row, ids in enumerate(tokens)]
    # A few fixed shapes, for the devices that compile each one.
    buckets = LengthBucketSampler(map(len, tokens), batch_size, sizes=6, shuffle=False)
    loader = DataLoader(samples, batch_sampler=buckets, collate_fn=functools.partial(collate, sizes=buckets.sizes))
    vectors = torch.zeros(len(sentences), model.config.hidden_size)
    for batch in tqdm(loader, "encoding"):
        mask = batch["mask"].to(device)
        states = model(batch["ids"].to(device), attention_mask=mask).last_hidden_state
        vectors[batch["row"]] = ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu()
    return vectors


def accuracies(vectors: Tensor, classes: list[str]) -> dict[str, float]:
    known = len(classes) * 4 // 5
    vectors = torch.nn.functional.normalize(vectors - vectors[:known].mean(0))
    nearest = torch.cat(
        [(part @ vectors[:known].T).topk(min(NEIGHBOURS, known)).indices for part in vectors[known:].split(256)]
    )
    guesses = [Counter(classes[row] for row in rows).most_common(1)[0][0] for rows in nearest.tolist()]
    held_out, majority = np.array(classes[known:]), Counter(classes[:known]).most_common(1)[0][0]
    return {"score": float(np.mean(held_out == guesses)), "baseline": float(np.mean(held_out == majority))}


def main() -> None:
    flags = runs.parser(__doc__, "glosses.txt", batch_size=32)
    flags.add_argument("--model", default="distilbert/distilbert-base-uncased")
    flags.add_argument("--device", default=torch.accelerator.current_accelerator(check_available=True) or "cpu")
    options = flags.parse_args()
    sentences, classes = read_sentences(options.data)
    vectors = encode(sentences, options.model, torch.device(options.device), options.batch_size)
    figures = accuracies(vectors, classes) if len(classes) > 1 else {"score": None, "baseline": None}
    runs.write_metrics(options.output, **figures)
    np.save(options.output / "vectors.npy", vectors.numpy())


if __name__ == "__main__":
    main()
