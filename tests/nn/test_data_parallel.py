import contextlib
import copy
import functools
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torchmetrics
from torch import nn
from torch.testing import assert_close
from torchmetrics import classification, wrappers

import crosstrain
from crosstrain.nn import DataParallel

Pair = namedtuple("Pair", "left right")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    torch.manual_seed(0)
    with crosstrain.simulate(devices=3) if request.param == "cuda" else contextlib.nullcontext():
        yield request.param


def both(module, device):
    """The module on one device, and its twin on three."""
    devices = ["cpu"] * 3 if device == "cpu" else None
    return module.to(device), DataParallel(copy.deepcopy(module), devices)


class Measured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 4)
        self.top = classification.MulticlassAccuracy(4, top_k=2)
        self.area = classification.MulticlassAUROC(4)
        self.group = torchmetrics.MetricCollection(
            [classification.MulticlassRecall(4), classification.MulticlassPrecision(4)]
        )
        self.correlation = torchmetrics.PearsonCorrCoef()
        self.window = wrappers.Running(torchmetrics.MeanSquaredError(), window=2)
        self.loss = torchmetrics.MeanMetric()
        self.total = torchmetrics.SumMetric()

    def forward(self, x, y):
        scores = self.layer(x)
        self.top(scores, y)
        self.area.update(scores, target=y)
        self.group(scores, y)
        self.correlation.update(scores[:, 0], x[:, 0])
        self.window.update(scores[:, 0], x[:, 0])
        self.loss.update(nn.functional.cross_entropy(scores, y))
        self.total.update(y.sum())
        return scores


def test_metrics_equal_those_of_one_device(device):
    one, several = both(Measured(), device)
    for size in (16, 7, 2):
        x, y = torch.randn(size, 5, device=device), torch.arange(size, device=device) % 4
        assert_close(several(x, y), one(x, y))
        assert_close(several.module.top._forward_cache, one.top._forward_cache)
    for name, metric in one.named_children():
        if name != "layer":
            assert_close(getattr(several.module, name).compute(), metric.compute())


class Stateful(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer = nn.Linear(5, 4)
        self.calls = self.seen = 0
        self.sums = torch.zeros(5, device=device)
        self.log = []
        self.tally = {"rows": 0}
        self.register_buffer("average", torch.zeros(5))

    def forward(self, x):
        self.calls += 1
        self.seen += len(x)
        self.tally["rows"] += len(x)
        self.sums += x.sum(0)
        self.average.mul_(0.9).add_(0.1 * x.mean(0))
        self.features = self.layer(x)
        self.penalty = self.features.square().mean()
        self.log.append(x[:, 0])
        return self.features * self.calls


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_attributes_equal_those_of_one_device(device, mode):
    one, several = both(Stateful(device), device)
    for size in (9, 8):
        x = torch.randn(size, 5, device=device)
        with mode():
            assert_close(several(x), one(x))
        for name in ("calls", "seen", "tally", "sums", "average", "features", "penalty"):
            assert_close(getattr(several.module, name), getattr(one, name), msg=name)
    assert_close(torch.cat(several.module.log), torch.cat(one.log))


class Tangled(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.rnn = nn.GRU(5, 4, batch_first=True)
        self.head, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.head.weight
        self.offsets = [torch.ones(4, device=device)]
        self.method = self.project
        self.closure = lambda x: self.tied(x)
        self.partial = functools.partial(self.project)

    def project(self, x):
        return self.head(x)

    def forward(self, x):
        assert next(self.parameters()).device == x.device
        self.rnn.flatten_parameters()
        return self.partial(self.closure(self.method(self.rnn(x)[0] + self.offsets[0])))


def test_methods_closures_and_plain_tensors_follow_the_replica(device):
    module = Tangled(device).to(device)
    x = torch.randn(7, 2, 5, device=device, requires_grad=True)
    several = DataParallel(module, ["cpu"] * 3 if device == "cpu" else None)
    gradients = [torch.autograd.grad(model(x).square().sum(), [x, *module.parameters()]) for model in (module, several)]
    assert_close(*gradients, check_device=False)


def test_batch_norm_keeps_the_first_replicas_statistics(device):
    one, several = both(nn.BatchNorm1d(5), device)
    x = torch.randn(12, 5, device=device)
    one(x[:4])
    several(x)
    assert_close(several.module.state_dict(), one.state_dict())


@dataclass
class Batch:
    values: torch.Tensor
    name: str


class Echo(nn.Module):
    def forward(self, batch, pair, scale, flag=None):
        return {"batch": batch, "pair": pair, "mean": batch.values.mean() * scale, "flag": flag, "n": len(pair.left)}


def test_nested_inputs_and_outputs_with_fewer_samples_than_devices():
    x = torch.arange(4.0).view(2, 2)
    result = DataParallel(Echo(), [0, 1, 2])(Batch(x, "a"), Pair(x, [x]), torch.tensor(2.0), flag=True)
    assert result["batch"].name == "a" and result["flag"] is True and result["n"] == [1, 1]
    assert_close((result["batch"].values, result["pair"], result["mean"]), (x, Pair(x, [x]), torch.tensor([1.0, 5.0])))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="one or more devices of one kind"):
        DataParallel(Echo(), [])
    with pytest.raises(ValueError, match=r"sizes along dimension 0 are \[1, 4\]"):
        DataParallel(nn.Bilinear(2, 2, 2), [0, 1])(torch.ones(4, 2), torch.ones(1, 2))
    with pytest.raises(TypeError, match="PackedSequence cannot be split"):
        DataParallel(nn.GRU(1, 1), [0, 1])(nn.utils.rnn.pack_sequence([torch.ones(2, 1)]))


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.state = nn.LSTM(2, 3, batch_first=True), None

    def forward(self, x):
        steps, state = self.rnn(x, self.state)
        self.state = tuple(part.detach() for part in state)
        return steps


def test_state_per_sample_returns_to_its_replica(device):
    one, several = both(Carrying(), device)
    for _ in range(3):
        x = torch.randn(8, 4, 2, device=device)
        assert_close(several(x), one(x))
