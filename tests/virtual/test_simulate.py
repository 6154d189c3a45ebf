import sys

import pytest
import torch

import crosstrain


def test_a_fault_raises_what_the_hardware_raises():
    with crosstrain.simulate("cuda"), pytest.raises(RuntimeError, match="Expected all tensors to be on the same"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_values_are_real():
    with crosstrain.simulate("cuda", devices=2):
        result = (torch.arange(3.0, device="cuda:1") * 2).sum()
        assert (result.item(), str(result.device), torch.cuda.device_count()) == (6, "cuda:1", 2)


def test_a_tensor_from_before_the_block_is_on_the_host():
    earlier = torch.ones(2)
    with crosstrain.simulate("cuda"), pytest.raises(RuntimeError, match="same device"):
        earlier + torch.ones(2).cuda()


def test_blocks_nest():
    with crosstrain.simulate("cuda"):
        with crosstrain.simulate("cuda", devices=3):
            assert torch.cuda.device_count() == 3
        assert torch.ones(1).cuda().is_cuda
        assert torch.cuda.device_count() == 1


def torch_names():
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    owners = [*modules, torch.Tensor, torch.nn.Module, torch.autograd.Function, torch.jit.ScriptModule]
    return {
        (owner.__name__, name): id(value)
        for owner in owners
        for name, value in list(vars(owner).items())
        if callable(value)
    }


def test_leaving_undoes_every_patch_even_after_an_error():
    with crosstrain.simulate("cuda"):
        torch.ones(1).cuda().sum()
    before, finders = torch_names(), list(sys.meta_path)
    with pytest.raises(ZeroDivisionError), crosstrain.simulate("cuda"):
        tensor = torch.ones(2).cuda()
        assert torch_names() != before
        raise ZeroDivisionError
    assert (torch_names(), sys.meta_path) == (before, finders)
    assert (tensor + torch.ones(2)).numpy().tolist() == [2, 2]


@pytest.mark.parametrize(("arguments", "cause"), [(("gpu",), "'gpu'"), (("cuda", 0), "not 0"), (("cuda", 65), "to 64")])
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        crosstrain.simulate(*arguments)


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.cpu, torch.bincount, torch.unique])
def test_sync_debug_mode_refuses_waits_and_ends_with_the_block(wait):
    with crosstrain.simulate("cuda"):
        one = torch.ones(1, dtype=torch.long, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        (one + one).to("cpu", non_blocking=True)
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait(one)
    with crosstrain.simulate("cuda"):
        assert torch.cuda.get_sync_debug_mode() == 0


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device, requires_grad=True)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, kinds, args, kwargs=None):
        return func(*(arg.inner if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


def test_a_wrapper_subclass_takes_part_in_autograd_without_a_driver():
    with crosstrain.simulate("cuda"):
        wrapper = Wrapper(torch.full((2,), 3.0, device="cuda"))
        (wrapper * wrapper).sum().backward()
        assert wrapper.is_cuda and wrapper.grad.tolist() == [6, 6]
