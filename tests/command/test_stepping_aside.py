from programs import run

PROGRAM = """
import torch
watched = []
layer = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)

def loss_of(rows, epoch):
    if epoch == 3:
        rows = rows.cuda()
    return layer(rows).sum()

for epoch in range(5):
    for step in range(20):
        loss_of(torch.ones(2), epoch).backward()
        optimizer.step()
        watched.append(torch._C._len_torch_function_stack())
    if epoch % 2:
        layer(torch.ones(2, device="cuda"))
torch.save(layer.to("cuda").state_dict(), "model.pt")
print(*(sum(watched[start : start + 20]) for start in range(0, 100, 20)))
"""


def test_run_stops_watching_and_still_repairs_what_comes_late(tmp_path):
    ended = run(tmp_path, PROGRAM, "--target", "cpu")
    assert ended.returncode == 0, ended.stderr
    counts = list(map(int, ended.stdout.split()))
    assert counts[3] == 20
    assert max(counts[:3] + counts[4:]) <= 5


def test_compiled_code_is_one_graph(tmp_path):
    source = """
        import torch
        @torch.compile(backend="eager", fullgraph=True)
        def double(values):
            for _ in range(1):
                values = values * 2
            return values
        print(double(torch.ones(1)).item(), torch.jit.script(double.__wrapped__)(torch.ones(1)).item())
    """
    ended = run(tmp_path, source, "--target", "cpu")
    assert ended.stdout == "2.0 2.0\n", ended.stderr
