"""Small uses of a GPU through every part of torch that is not an operator.

On a real GPU, `python probes.py recording.json` writes what each gave. `test_probes.py` asks the same of a virtual one.
"""

import io
import json
import sys
import threading
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

EXPRESSIONS = """
torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()
torch.accelerator.is_available(), torch.accelerator.current_accelerator().type, torch.accelerator.device_count()
torch.cuda.is_bf16_supported(), torch.cuda.get_device_capability(), torch.backends.cudnn.is_available()
torch.get_device_module().__name__, torch.backends.mps.is_available()
torch.cuda.set_device(3)
torch.device(0), torch.device("cuda"), torch.device("cuda", 0)
g().is_cuda, g().is_cpu, g().get_device(), c().get_device(), g().type(), g().long().type()
isinstance(g(), torch.cuda.FloatTensor), isinstance(g(), torch.FloatTensor), isinstance(c(), torch.FloatTensor)
repr(g()), repr(c()), f"{g().sum():.1f}", str(g().requires_grad_())
c().to(0), c().cuda(0), c().to(g()), c().type_as(g().half()), g().cpu(), c().to("cuda", torch.int32)
c().cuda("cpu")
c().to("cuda:2")
c().type(torch.cuda.LongTensor), g().type(torch.LongTensor), g().type(torch.int64), c().type("torch.cuda.FloatTensor")
torch.cuda.FloatTensor(2), torch.cuda.LongTensor([1]), torch.Tensor(2), g().new(2), g().new_ones(2), g().new_tensor([1])
torch.Tensor([1.0], device="cuda")
torch.FloatTensor(g())
torch.tensor([g().sum(), g().sum()]), torch.as_tensor(g()), torch.as_tensor(np.ones(2), device="cuda")
torch.zeros_like(g()), torch.zeros_like(g(), device="cpu"), torch.zeros_like(c(), device="cuda")
g().tolist(), g().sum().item(), bool(g().sum()), [1, 2, 3][g().long()[0]]
g().numpy()
g().numpy(force=True).tolist()
np.array(g())
np.sum(g())
np.mean([g().sum(), g().sum()])
np.ones(2) * g()
g() * np.ones(2)
g() * np.float32(2), g()[np.array([0, 1])]
g().untyped_storage().device, c().untyped_storage().device
torch.from_dlpack(g()), torch.from_dlpack(c())
c().pin_memory().is_pinned(), c().is_pinned(), torch.ones(2, pin_memory=True).is_pinned()
g().pin_memory()
copy.deepcopy(g()), copy.copy(g()), copy.deepcopy(nn.Linear(2, 2).cuda()).weight, pickle.loads(pickle.dumps(g()))
reloaded(g()), reloaded(g(), map_location="cpu"), reloaded(c(), map_location="cuda"), reloaded(c())
reloaded(g(), map_location=lambda storage, _: storage), reloaded(c(), map_location=lambda storage, _: storage.cuda())
reloaded(g(), map_location={"cuda:0": "cpu"}), reloaded(c(), map_location=torch.device("cuda"))
reloaded(c(), map_location="cuda:1")
nn.Linear(2, 2).to(g()).weight, nn.Linear(2, 2).to(0).weight, nn.Linear(2, 2, device="cuda").weight
nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight, nn.LazyLinear(2).cuda()(g())
nn.Linear(2, 2).type(torch.cuda.HalfTensor).weight, nn.BatchNorm1d(2).cuda().num_batches_tracked
nn.LSTM(2, 2).cuda()(g(3, 2))[0], nn.TransformerEncoderLayer(2, 1, 4, batch_first=True).cuda().eval()(g(1, 3, 2))
nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)).cuda()(g()), nn.utils.spectral_norm(nn.Linear(2, 2)).cuda()(g())
nn.utils.rnn.pack_padded_sequence(g(3, 2, 2), [3, 2])[:2], nn.utils.rnn.pad_sequence([g(2), g(3)])
torch.randn(2, device="cuda", generator=torch.Generator("cuda")), torch.Generator("cuda").device.type
torch.randn(2, device="cuda", generator=torch.Generator())
torch.randn(2, generator=torch.Generator("cuda"))
torch.randn(2, device="cuda", generator=torch.cuda.default_generators[0])
torch.cuda.get_rng_state(), torch.set_rng_state(torch.get_rng_state())
torch.cuda.set_rng_state(torch.cuda.get_rng_state())
torch.set_rng_state(torch.get_rng_state().cuda())
torch.cuda.set_rng_state(torch.cuda.get_rng_state().cuda())
g(2, 2).to_sparse().to_dense(), torch.sparse.mm(g(2, 2).to_sparse(), g(2, 2)), c(2, 2).to_sparse().cuda().is_cuda
torch.sparse.mm(c(2, 2).to_sparse(), g(2, 2))
torch.nested.nested_tensor([g(2), g(3)]).to_padded_tensor(0)
torch.nested.nested_tensor([g(2, 2), g(3, 2)], layout=torch.jagged).sin().values()
torch.func.vmap(torch.sin)(g()), torch.func.grad(lambda x: x.sin().sum())(g()), torch.func.jacrev(torch.sin)(g())
torch.func.grad(lambda x: (x * c()).sum())(g())
torch.autograd.functional.hessian(lambda x: x.pow(3).sum(), g())
torch.distributions.Normal(g(), 1).sample(), torch.distributions.Categorical(g()).log_prob(g().long())
torch.distributions.Normal(0, 1).log_prob(g()), torch.distributions.Normal(0, 1).sample((2,))
torch.distributions.Normal(c(), c()).log_prob(g())
torch.jit.script(nn.Linear(2, 2).cuda())(g()), torch.jit.script(nn.Linear(2, 2)).cuda()(g())
torch.jit.script(nn.Linear(2, 2))(g())
torch.jit.trace(nn.Linear(2, 2).cuda(), g())(g()), torch.jit.trace(torch.sin, g())(g())
torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).cuda().eval()))(g())
script_reloaded(nn.Linear(2, 2), map_location="cuda")(g()), script_reloaded(nn.Linear(2, 2)).cuda()(g())
script_reloaded(nn.Linear(2, 2).cuda(), map_location="cpu")(c())
script_reloaded(nn.Linear(2, 2).cuda())(g()) + g()
leaf().sin().backward(g())
leaf().sin().backward(c())
leaf().sum().backward(torch.tensor(1.0))
torch.autograd.grad((x := leaf()).sin(), x, g()), torch.autograd.grad((x := leaf()).sin().sum(), x, create_graph=True)
torch.autograd.grad((x := leaf()).sin(), x, c())
setattr(leaf(), "grad", c())
next(iter(DataLoader(TensorDataset(c(4)), pin_memory=True)))[0].is_pinned()
next(iter(DataLoader(TensorDataset(g(4)), batch_size=2, shuffle=True)))
next(iter(DataLoader(TensorDataset(g(4)), pin_memory=True)))
""".strip().splitlines()


def c(*shape):
    return torch.ones(shape or 2)


def g(*shape):
    return torch.ones(shape or 2, device="cuda")


def leaf():
    return g().requires_grad_()


def reloaded(value, save=torch.save, load=torch.load, **options):
    file = io.BytesIO()
    save(value, file)
    file.seek(0)
    return load(file, **options)


def script_reloaded(module, **options):
    return reloaded(torch.jit.script(module), torch.jit.save, torch.jit.load, **options)


def probe_default_device():
    with torch.device("cuda"):
        return torch.ones(2), nn.Linear(2, 2).weight, torch.from_numpy(np.ones(2)), torch.Tensor(2)


def probe_shuffling_with_a_default_device():
    with torch.device("cuda"):
        return list(DataLoader(range(4), shuffle=True))


def probe_streams_and_events():
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
    start.record()
    with torch.cuda.stream(stream):
        is_current, result = torch.cuda.current_stream() == stream, g() + 1
    torch.cuda.current_stream().wait_stream(stream)
    result.record_stream(stream)
    end.record()
    torch.cuda.synchronize()
    return is_current, result, end.query(), start.elapsed_time(end) >= 0


def probe_memory_count():
    before = torch.cuda.memory_allocated()
    tensor = g(1000)
    during = torch.cuda.memory_allocated()
    del tensor
    return during - before, torch.cuda.memory_allocated() - before


def probe_profiler():
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        g().sin()
    return any(event.key == "aten::sin" for event in profile.key_averages())


def probe_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(outcome(lambda: g() + c())))
    thread.start()
    thread.join()
    return results


def probe_gradient_follows_a_move():
    host = c().requires_grad_()
    host.cuda().sum().backward()
    return host.grad


def probe_hooks_see_the_device():
    seen = []
    layer = nn.Linear(2, 2).cuda()
    layer.register_full_backward_hook(lambda _, inputs, outputs: seen.extend([*inputs, *outputs]))
    layer.weight.register_hook(seen.append)
    layer(leaf()).sum().backward()
    return seen


def probe_hook_mixes_devices():
    x = leaf()
    x.register_hook(lambda gradient: gradient * c())
    x.sin().sum().backward()


def probe_hook_returns_a_host_gradient():
    x = leaf()
    x.register_hook(lambda gradient: gradient.cpu())
    x.sin().sum().backward()


def with_backward(gradient_from):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient_from(gradient))

    x = leaf()
    Function.apply(x).sum().backward()
    return x.grad


def probe_function_backward():
    return with_backward(lambda gradient: gradient * g())


def probe_function_backward_mixes_devices():
    return with_backward(lambda gradient: gradient * c())


def probe_function_backward_returns_a_host_gradient():
    return with_backward(lambda gradient: c())


def probe_saved_tensors_hooks():
    seen = []

    def pack(tensor):
        seen.append(tensor.device)
        return tensor.device, tensor.cpu()

    x = leaf()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        x.sin().sum().backward()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        x.exp().sum().backward()
    return seen, x.grad


def probe_checkpoints_under_autocast():
    layer, results = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Linear(2, 2)).cuda(), []
    for reentrant in (False, True):
        with torch.autocast("cuda"):
            results.append(checkpoint(layer, leaf(), use_reentrant=reentrant))
        results[-1].sum().backward()
    return results, layer[0].weight.grad


def probe_optimizers():
    states = []
    for options in ({}, {"foreach": False}, {"fused": True}, {"capturable": True}):
        layer = nn.Linear(2, 2).cuda()
        optimizer = torch.optim.AdamW(layer.parameters(), **options)
        layer(g()).sum().backward()
        states.append(nn.utils.clip_grad_norm_(layer.parameters(), 1))
        optimizer.step()
        states.append(list(optimizer.state[layer.weight].values()))
    return states


def probe_scaler():
    layer, scaler = nn.Linear(2, 2).cuda(), torch.amp.GradScaler(init_scale=4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for factor in (1, float("inf")):
        with torch.autocast("cuda"):
            loss = layer(g()).sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), layer.weight.isfinite().all().item()


def probe_loading_keeps_the_device():
    copied, assigned, state = nn.Linear(2, 2).cuda(), nn.Linear(2, 2).cuda(), nn.Linear(2, 2).state_dict()
    copied.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    return copied.weight, assigned.weight


def probe_seeds_repeat():
    draws = []
    for _ in range(2):
        torch.cuda.manual_seed_all(1)
        draws.append(torch.randn(3, device="cuda"))
    return torch.equal(*draws)


def describe(value):
    if isinstance(value, torch.Tensor):
        return f"{value.device} {value.dtype}"
    return [describe(item) for item in value] if isinstance(value, (list, tuple)) else str(value)


def outcome(probe):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return describe(probe())
    except Exception as error:
        return f"raises {type(error).__name__}"


PROBES = {
    **{line: lambda line=line: eval(line, dict(globals())) for line in EXPRESSIONS},
    **{name: probe for name, probe in list(globals().items()) if name.startswith("probe_")},
}

if __name__ == "__main__":
    outcomes = {name: outcome(probe) for name, probe in PROBES.items()}
    with open(sys.argv[1], "w") as file:
        json.dump(
            {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "outcomes": outcomes}, file, indent=1
        )
