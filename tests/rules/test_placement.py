"""One rehearsal finds every fault, once each, at its line and with its cause. `run` gets past them all."""

import pytest
from programs import check, python, run

FAULTS = """
import threading
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.offset = torch.ones(4)
        self.heads = [nn.Linear(4, 4), nn.Linear(4, 4)]
        self.gain = nn.Parameter(torch.ones(4)).to(device)  # finds: detached-parameter

    def forward(self, x):
        x = self.first(x) * self.gain
        x = x + self.offset  # finds: device-mismatch
        for head in self.heads:
            x = head(x)  # finds: device-mismatch
        x = nn.LayerNorm(4)(x)  # finds: device-mismatch
        return x * torch.arange(4)  # finds: device-mismatch


model = Model()
optimizer = torch.optim.Adagrad(model.first.parameters())
model.to(device)
optimizer.add_param_group({"params": [model.gain]})
for step in range(4):
    target = torch.randn(2, 4)
    target.to(device)
    loss = (model(torch.ones(2, 4, device=device)) - target).square().mean()  # finds: device-mismatch
    loss.register_hook(lambda gradient: (gradient.expand(2) * torch.ones(2)).mean())  # finds: device-mismatch
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # finds: optimizer-state

thread = threading.Thread(target=lambda: torch.cat([torch.ones(1), model.gain]))  # finds: device-mismatch
thread.start()
thread.join()
noise = torch.randn(4, device=device, generator=torch.Generator().manual_seed(1))  # finds: generator-device
zeros = torch.Tensor([0.0], device=device)  # finds: legacy-constructor
last = torch.ones(1, device="cuda:3" if device == "cuda" else device)  # finds: missing-device
print(np.asarray((model.gain * model.first.bias + noise + zeros + last).detach()))  # finds: host-only
"""


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    return check(tmp_path_factory.mktemp("faults"), FAULTS)


def test_every_fault_is_found_once(checked):
    assert (checked.status, checked.found) == (1, checked.marked)
    assert len(checked.findings) == len(checked.marked)


@pytest.mark.parametrize(
    ("failing", "cause", "help"),
    [
        ("x + self.offset", "self.offset = ", 'register_buffer("offset"'),
        ("head(x)", "self.heads = ", "nn.ModuleList"),
        ("nn.LayerNorm", "nn.LayerNorm", "in `__init__`"),
        ("torch.arange", "torch.arange", "device=x.device"),
        ("- target", "target.to(device)", "assign the result"),
        ("optimizer.step()", "torch.optim.Adagrad", "move the model first"),
    ],
)
def test_the_real_cause_is_named(checked, failing, cause, help):
    def text(place):
        return checked.source.splitlines()[place["location"]["line"] - 1]

    [finding] = [finding for finding in checked.findings if failing in text(finding)]
    assert cause in text(finding["notes"][0])
    assert help in finding["help"]


def test_run_reaches_what_the_laptop_reaches(tmp_path, checked):
    ended = run(tmp_path, FAULTS, "--virtual", "--target", "cuda")
    assert (ended.returncode, ended.stdout) == (0, python(tmp_path, FAULTS).stdout), ended.stderr
    assert ended.stderr.count("repaired[") == len(checked.marked)


def test_children_and_workers_are_followed(tmp_path):
    source = """
    import subprocess, sys, torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.ones(2).cuda()  # finds: cuda-in-fork

    if sys.argv[1:]:
        torch.ones(2).cuda().numpy()  # finds: host-only
    else:
        torch.ones(2).cuda()
        list(torch.utils.data.DataLoader(Samples(), num_workers=1, multiprocessing_context="fork"))
        subprocess.run([sys.executable, __file__, "child"], env={}, check=True)
    """
    checked = check(tmp_path, source)
    assert checked.found == checked.marked


def test_a_fallback_is_no_error_but_a_swallowed_fault_is(tmp_path):
    source = """
    import torch
    x = torch.ones(2, device="cuda", requires_grad=True)
    try:
        values = x.detach().numpy()
    except TypeError:
        values = x.detach().cpu().numpy()
    for _ in range(2):
        try:
            (x * torch.ones(2)).sum().backward()  # finds: device-mismatch
        except RuntimeError:
            continue
    """
    checked = check(tmp_path, source)
    assert checked.found == checked.marked
