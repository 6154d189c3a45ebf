"""Times `crosstrain.data.collate` against `pad_sequence` on the same ragged batches. Below 1 is faster."""

import functools
import random
import time
import timeit

import torch
from torch.nn.utils.rnn import pad_sequence

from crosstrain.data import collate

CASES = [(8, 128, ()), (32, 128, ()), (256, 512, ()), (32, 400, (80,)), (16, 160_000, ())]


def seconds(function, batches):
    return timeit.timeit(lambda: [function(batch).shape for batch in batches], number=3, timer=time.process_time)


def main():
    torch.set_num_threads(1)
    chance = random.Random(0)
    reference = functools.partial(pad_sequence, batch_first=True)
    for count, longest, rest in CASES:
        dtype = torch.int64 if longest < 1000 and not rest else torch.float32
        lengths = [[chance.randint(longest // 8, longest) for _ in range(count)] for _ in range(20)]
        batches = [[torch.ones(length, *rest, dtype=dtype) for length in batch] for batch in lengths]
        assert all(torch.equal(collate(batch), reference(batch)) for batch in batches)
        pairs = [(seconds(collate, batches), seconds(reference, batches)) for _ in range(9)]
        ours, theirs = map(min, zip(*pairs, strict=True))
        print(f"{count:>3} samples of up to {(longest, *rest)!s:<10} {ours / theirs:.2f} x pad_sequence's time")


if __name__ == "__main__":
    main()
