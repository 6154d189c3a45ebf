"""A script that prints what torch sees, as one line of JSON."""

import json


def main() -> None:
    import torch
    import torch.distributed

    devices = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        devices.append(f"cuda:{index} {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
    if hasattr(torch, "xpu"):
        devices += [f"xpu:{index} {torch.xpu.get_device_name(index)}" for index in range(torch.xpu.device_count())]
    if torch.backends.mps.is_available():
        devices.append("mps:0")
    has = {name: getattr(torch.distributed, f"is_{name}_available", bool) for name in ("gloo", "nccl", "xccl", "mpi")}
    seen = {
        "version": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "architectures": " ".join(torch.cuda.get_arch_list()) or None,
        "backends": " ".join(name for name, is_available in has.items() if is_available()) or None,
        "devices": devices,
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
