"""Under `run` and `check`, a program sees what it sees under plain Python."""

import signal
import subprocess
import sys

import pytest
from programs import COMMAND, ENVIRONMENT, crosstrain, python, run, write

LOOKS_AROUND = """
import sys
print(sys.argv, sys.path[:3], __name__, __file__, __spec__ and __spec__.name, sorted(globals()), input())
sys.exit(7)
"""

TRAINS = """
import hashlib, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(24, 2)]
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
loader = DataLoader(TensorDataset(torch.randn(64, 3, 8), torch.randint(2, (64,))), 8, shuffle=True, num_workers=1)
for epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
with torch.no_grad():
    outputs = model.eval()(x.to(device))
torch.save(model.state_dict(), "model.pt")
print(hashlib.sha256(b"".join(t.cpu().numpy().tobytes() for t in [*model.state_dict().values(), outputs])).hexdigest())
"""


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["folder"]])
def test_arguments_paths_and_input(tmp_path, command, program):
    (tmp_path / "folder").mkdir()
    write(tmp_path, LOOKS_AROUND)
    write(tmp_path / "folder", LOOKS_AROUND, "__main__.py")
    words = [*program, "--strict", "-m", "a b"]
    options = {"cwd": tmp_path, "input": "typed\n", "capture_output": True, "text": True}
    plain = subprocess.run([sys.executable, *words], **options)
    ended = crosstrain(tmp_path, command, *words, input="typed\n")
    assert ended.stdout.splitlines()[0] == plain.stdout.strip()
    assert ended.returncode == (7 if command == "run" else 3)


def test_a_traceback_is_pythons_own(tmp_path):
    source = "import torch\ntorch.nn.Sequential(torch.nn.Softmax(2))(torch.ones(3))"
    plain, ended = python(tmp_path, source), run(tmp_path, source, "--virtual", "--target", "cuda")
    assert (ended.returncode, ended.stderr.partition("\n")[2]) == (1, plain.stderr)


def test_signals_reach_the_program(tmp_path):
    write(tmp_path, "import signal\nsignal.signal(15, lambda *_: print('saving'))\nprint(flush=True)\ninput()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**ENVIRONMENT, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([*COMMAND, "run", "train.py"], cwd=tmp_path, env=environment, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.stdout.readline() == "saving\n"
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("KeyboardInterrupt\n")
    assert process.returncode == -signal.SIGINT


def test_a_correct_program_gets_the_same_weights_bit_for_bit(tmp_path):
    plain = python(tmp_path, TRAINS)
    assert len(plain.stdout) == 65, plain.stderr
    for flags in (["--target", "cpu"], ["--virtual", "--target", "cuda"]):
        (tmp_path / "model.pt").unlink()
        ended = run(tmp_path, TRAINS, *flags)
        assert ended.stdout == plain.stdout
        assert "repaired" not in ended.stderr
        assert (tmp_path / "model.pt").exists()


def test_hard_coded_cuda_means_the_cpu(tmp_path):
    source = """
    import torch
    torch.cuda.set_device(0)
    with torch.autocast("cuda"):
        x = torch.nn.Linear(2, 2).cuda()(torch.cuda.FloatTensor([1, 2]) + torch.ones(2, device="cuda:1"))
    torch.cuda.synchronize()
    print(x.device)
    """
    ended = run(tmp_path, source, "--target", "cpu")
    assert (ended.returncode, ended.stdout) == (0, "cpu\n"), ended.stderr
    assert "crosstrain: running on cpu" in ended.stderr
