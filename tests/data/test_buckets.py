"""`LengthBucketSampler`."""

import random

import pytest
import torch

from crosstrain.data import LengthBucketSampler, collate

LENGTHS = random.Random(0).choices(range(1, 200), k=1000)


def test_ranks_get_equal_batches_that_cover_the_data():
    chance = random.Random(0)
    for _ in range(200):
        lengths, ranks = LENGTHS[: chance.randrange(70)], chance.randint(1, 4)
        options = {"sizes": chance.choice([None, 3]), "shuffle": chance.random() < 0.5, "num_replicas": ranks}
        size, drop_last = chance.randint(1, 6), chance.random() < 0.5
        samplers = [LengthBucketSampler(lengths, size, drop_last=drop_last, rank=r, **options) for r in range(ranks)]
        shards = list(map(list, samplers))
        assert len({tuple(map(len, shard)) for shard in shards}) == 1
        assert len(shards[0]) == len(samplers[0])
        seen = [index for shard in shards for batch in shard for index in batch]
        assert len(set(seen)) == (len(seen) if drop_last else len(lengths))


def test_batches_need_little_padding():
    padded = sum(len(batch) * max(LENGTHS[i] for i in batch) for batch in LengthBucketSampler(LENGTHS, 8))
    assert padded < 1.05 * sum(LENGTHS)


def test_sizes_bound_the_shapes():
    sampler = LengthBucketSampler(LENGTHS, 8, sizes=4)
    shapes = {collate([torch.ones(LENGTHS[i]) for i in batch], sizes=sampler.sizes).shape for batch in sampler}
    assert shapes == {(8, size) for size in sampler.sizes}
    assert len(shapes) == 4


def test_each_pass_differs_and_set_epoch_repeats_it():
    sampler = LengthBucketSampler(LENGTHS, 8)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert first != second == list(sampler)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"rank": 2, "num_replicas": 2}, "rank must be from 0 to 1"),
        ({"sizes": [4]}, "sample 1 has length 9"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        LengthBucketSampler([3, 9], **{"batch_size": 2, **options})
