"""The ways of making a tensor that torch does not show to modes: typed constructors, NumPy and buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crosstrain.hooks.operations import as_operation
from crosstrain.hooks.patching import Patches
from crosstrain.hooks.requests import HOST, LEGACY_TYPES, parse_device, parse_legacy_type

Made = Callable[[Tensor, str], object]
"""Is given a new host tensor and the name of what made it."""


def watch_typed_constructors(patches: Patches, made: Made, default_device: Callable[[], torch.device | None]) -> None:
    """`torch.Tensor(...)` and `torch.FloatTensor(...)`."""

    def construct(native: Callable[..., Tensor], home: torch.device | None) -> Callable[..., Tensor]:
        @as_operation
        def legacy_constructor(*args: Any, device: Any = None) -> Tensor:
            wanted = home or default_device() or HOST
            if device is not None and (given := parse_device(device).type) != wanted.type:
                raise RuntimeError(f"legacy constructor expects device type: {wanted.type} but device type: {given} was passed")
            if args and isinstance(args[0], Tensor) and home == HOST and args[0].device != HOST:
                raise TypeError(f"expected a tensor on the cpu (got one with device={args[0].device})")
            result = native(*args)
            made(result, "Tensor")
            return result if wanted == HOST else result.to(device or wanted)

        return legacy_constructor

    for name, dtype in LEGACY_TYPES.items():
        native = getattr(torch, name)
        patches.set(torch, name, _typed_class("torch", name, dtype, construct(native, HOST)))
        patches.set(torch.cuda, name, _typed_class("torch.cuda", name, dtype, construct(native, torch.device("cuda"))))

    native_new = torch._C.TensorBase.__new__
    plain = construct(functools.partial(native_new, Tensor), None)

    # torch's compiler checks this signature when it is imported.
    def __new__(*args: Any, **kwargs: Any) -> Tensor:
        return plain(*args[1:], **kwargs) if args[0] is Tensor else native_new(*args, **kwargs)

    patches.set(Tensor, "__new__", staticmethod(__new__))


def _typed_class(module: str, name: str, dtype: torch.dtype, construct: Callable[..., Tensor]) -> type:
    is_cuda = module == "torch.cuda"

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
            return construct(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            is_dense = isinstance(instance, Tensor) and instance.layout == torch.strided
            return is_dense and instance.dtype == dtype and instance.device.type == ("cuda" if is_cuda else "cpu")

    # `Tensor.type` reads the full name from the class.
    fields = {"dtype": dtype, "layout": torch.strided, "is_cuda": is_cuda, "is_sparse": False}
    return Kind(f"{module}.{name}", (), {"__module__": module, "__qualname__": name, **fields})


def watch_default_type(patches: Patches, set_default_device: Callable[[torch.device], object]) -> None:
    def replace(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def _set_default_tensor_type(kind: Any) -> None:
            if (meaning := parse_legacy_type(kind)) is None:
                return original(kind)
            set_default_device(meaning[0])
            torch.set_default_dtype(meaning[1])

        return _set_default_tensor_type

    patches.replace("torch._C:_set_default_tensor_type", replace)


def watch_borrowed_memory(patches: Patches, made: Made) -> None:
    def replace(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(original)
        def borrow(*args: Any, **kwargs: Any) -> Tensor:
            result = original(*args, **kwargs)
            made(result, original.__name__)
            return result

        return borrow

    patches.replace("torch:from_numpy", replace)
    patches.replace("torch:frombuffer", replace)
