import socket
import subprocess

import psutil
from programs import COMMAND, ENVIRONMENT, run, write

TRAINING = """
import os, signal, time, torch
import torch.distributed as dist
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    model(torch.randn(4, 3).cuda()).sum().backward()
    optimizer.step()
"""


def test_two_nodes_train_one_model(tmp_path):
    write(
        tmp_path,
        TRAINING + "print(model.module.weight.tolist())\ndist.barrier()\ndel model\ndist.destroy_process_group()",
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--target", "cpu", "--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(port)]
    options = {"cwd": tmp_path, "env": {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    nodes = [subprocess.Popen([*COMMAND, "run", *flags, "--node-rank", rank, "train.py"], **options) for rank in "01"]
    first, second = (node.communicate(timeout=300)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    assert first == second != b""


def test_killing_a_rank_ends_them_all(tmp_path):
    ending = (
        "print(f'{os.getpid()} ')\ndist.barrier()\nos.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(600)"
    )
    ended = run(tmp_path, TRAINING + ending, "--target", "cpu", "--nproc-per-node", "2")
    assert ended.returncode == 137
    assert "rank 1 was ended by a signal" in ended.stderr
    assert [psutil.pid_exists(int(pid)) for pid in ended.stdout.split()] == [False, False]
