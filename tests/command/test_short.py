"""Long programs end soon, having reached their later parts, and change no file."""

import pytest
from programs import check

PROGRAM = """
import itertools, torch
from torch.utils.data import DataLoader, TensorDataset

model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(TensorDataset(torch.randn(50_000, 4)), 10)
for epoch in {epochs}:
    for (x,) in loader:
        optimizer.zero_grad()
        model(x.cuda()).square().mean().backward()
        optimizer.step()
    if epoch == 1:
        model(x)  # finds: device-mismatch
    if (epoch + 1) % 50 == 0:
        torch.save(model.state_dict(), "model.pt")
        torch.load("model.pt")["weight"].numpy()  # finds: host-only
"""


@pytest.mark.parametrize("epochs", ["range(100)", "itertools.count()"])
def test_late_faults_are_reached_in_few_steps(tmp_path, epochs):
    (tmp_path / "model.pt").write_text("a week of training")
    checked = check(tmp_path, PROGRAM.format(epochs=epochs))
    assert checked.found == checked.marked
    assert checked.report["steps"] < 200
    assert checked.report["cuts"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "train.py"]
    assert (tmp_path / "model.pt").read_text() == "a week of training"
