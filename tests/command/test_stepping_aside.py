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
    assert 5 < counts[3] < 10
    assert max(counts[:3] + counts[4:]) <= 5


def test_a_repaired_block_is_watched_up_to_its_last_repair(tmp_path):
    source = """
        import torch
        class Probe(torch.nn.Linear):
            def forward(self, rows):
                watched.append(torch._C._len_torch_function_stack())
                return super().forward(rows)
        watched, layer = [], Probe(2, 2)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for step in range(40):
            first = layer(torch.ones(2).cuda())
            (first + layer(torch.ones(2).cuda())).sum().backward()
            optimizer.step()
        print(sum(watched[40::2]), sum(watched[41::2]))
        for step in range(40):
            layer(sum([torch.ones(2).cuda() for _ in range(2 + step // 30)])).sum().backward()
            optimizer.step()
    """
    ended = run(tmp_path, source, "--target", "cpu")
    assert (ended.returncode, ended.stdout) == (0, "20 0\n"), ended.stderr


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
