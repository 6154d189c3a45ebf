import json
from pathlib import Path

import pytest
import torch
from programs import check, python, run
from torch import nn
from torch.testing import assert_close

from crosstrain.nn import SyncBatchNorm


@pytest.fixture(scope="module", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def differences(tmp_path_factory, request):
    ended = python(
        tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("ranks_of_batch_norm.py"), [request.param]
    )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


EXACT = "uneven,empty rank,one sample each,cumulative,not affine,untracked,sequences,sub-group,channels last".split(",")
EXACT.append("empty first rank")


@pytest.mark.parametrize(
    ("setting", "tolerance"),
    [*((setting, 1e-9) for setting in EXACT), ("large mean", 0.02), ("bfloat16", 0.05), ("float16", 0.03)],
)
def test_three_ranks_equal_batch_norm_on_the_whole_batch(differences, setting, tolerance):
    assert differences[setting] < tolerance


def test_one_collective_each_way(differences):
    assert differences["collectives"] == [1, 1]


def test_conversion_keeps_the_tensors_and_the_results():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4, momentum=None)))
    x = torch.randn(5, 3)
    expected, before = model(x), model.state_dict(keep_vars=True)
    converted = SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(converted[1][0]) is SyncBatchNorm
    assert all(tensor is before[name] for name, tensor in converted.state_dict(keep_vars=True).items())
    assert_close(converted(x), expected)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="at least 2D input"):
        SyncBatchNorm(3)(torch.ones(3))
    with pytest.raises(ValueError, match="LazyBatchNorm1d has no size yet"):
        SyncBatchNorm.convert_sync_batchnorm(nn.LazyBatchNorm1d())


TORCHS_LAYER = """
import torch
import torch.distributed as dist
from torch import nn

on_gpu = torch.cuda.is_available()
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()
device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
torch.manual_seed(0)
x = torch.randn(5, 3, 2, 2)
net = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
expected = net(x).detach().split(3)[rank]
net = nn.SyncBatchNorm.convert_sync_batchnorm(net).to(device)  # finds: sync-batch-norm
model = nn.parallel.DistributedDataParallel(net)
output = model(x.split(3)[rank].to(device))
output.square().sum().backward()
torch.testing.assert_close(output.cpu(), expected)
with torch.autocast(device.type):
    model(x.split(3)[rank].to(device)).square().sum().backward()
dist.barrier()
del model
dist.destroy_process_group()
"""


def test_torchs_layer_is_refused_on_the_cpu_and_repaired(tmp_path):
    checked = check(tmp_path, TORCHS_LAYER, "--target", "cpu", "--nproc-per-node", "2")
    assert checked.found == checked.marked
    ended = run(tmp_path, TORCHS_LAYER, "--target", "cpu", "--nproc-per-node", "2")
    assert ended.returncode == 0 and "repaired[sync-batch-norm]" in ended.stderr, ended.stderr


def test_torchs_layer_synchronises_on_virtual_gpus(tmp_path):
    checked = check(tmp_path, TORCHS_LAYER, "--nproc-per-node", "2")
    assert (checked.verdict, checked.findings) == ("pass", [])
