"""Finds the brain in MRI slices with a U-Net. Under torchrun, its batch norm is synchronised across the ranks.

`--data` has the folders `images` and `masks`, with files of the same names.
"""

import argparse
import os

import runs
import slices
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from crosstrain.nn import SyncBatchNorm


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), SyncBatchNorm(outputs), nn.ReLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), SyncBatchNorm(outputs), nn.ReLU()),
    )


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(3)]
        self.first, self.last = block(1, width), nn.Conv2d(width, 1, 1)
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), block(narrow, 2 * narrow)) for narrow in widths)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * narrow, narrow, 2, stride=2) for narrow in widths[::-1])
        self.merge = nn.ModuleList(block(2 * narrow, narrow) for narrow in widths[::-1])

    def forward(self, pictures: Tensor) -> Tensor:
        levels = [self.first(pictures)]
        for down in self.down:
            levels.append(down(levels[-1]))
        features = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            features = merge(torch.cat([up(features), levels.pop()], 1))
        return self.last(features)


def dice(predictions: Tensor, truths: Tensor) -> float:
    return float(2 * (predictions * truths).sum() / (predictions.sum() + truths.sum()).clamp(min=1))


def best_threshold(pictures: Tensor, truths: Tensor) -> float:
    return max(torch.linspace(0, 1, 50).tolist(), key=lambda level: dice(pictures > level, truths))


def join_ranks(kind: str) -> tuple[torch.device, int, int]:
    if "RANK" not in os.environ:
        return torch.device(kind), 0, 1
    device = torch.device(kind, int(os.environ["LOCAL_RANK"])) if kind != "cpu" else torch.device(kind)
    if kind != "cpu":
        torch.accelerator.set_device_index(device.index)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    return device, dist.get_rank(), dist.get_world_size()


def fit(
    net: UNet, data: TensorDataset, options: argparse.Namespace, device: torch.device, rank: int, ranks: int
) -> list[float]:
    """Gives the loss of every step, those before a checkpoint included."""
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    checkpoint, state = options.output / "last.pt", {"epochs": 0, "losses": []}
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu")
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])
    model = nn.parallel.DistributedDataParallel(net) if ranks > 1 else net
    sampler = DistributedSampler(data, ranks, rank, drop_last=True)
    loader = DataLoader(data, min(options.batch_size, len(sampler)), sampler=sampler, drop_last=True)
    for epoch in range(state["epochs"], options.epochs):
        sampler.set_epoch(epoch)
        losses = []
        for pictures, truths in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(pictures.to(device)), truths.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        means = torch.stack(losses) / ranks
        if ranks > 1:
            dist.all_reduce(means)
        state.update(epochs=epoch + 1, losses=state["losses"] + means.tolist())
        if rank == 0:
            print(f"epoch {epoch + 1} of {options.epochs}: loss {state['losses'][-1]:.4f}", flush=True)
            # In two steps, so that an interruption leaves the last whole one.
            torch.save({**state, "net": net.state_dict(), "optimizer": optimizer.state_dict()}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)
    return state["losses"]


def main() -> None:
    flags = runs.parser(__doc__, "brain", batch_size=8)
    for name, default in (("epochs", 15), ("width", 8), ("side", 64)):
        flags.add_argument(f"--{name}", type=runs.count, default=default)
    flags.add_argument("--device", default=str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    options = flags.parse_args()
    if options.side % 8:
        flags.error("--side must be a multiple of 8")
    train, test = slices.read(options.data, options.side)
    options.output.mkdir(parents=True, exist_ok=True)
    device, rank, ranks = join_ranks(options.device)
    torch.manual_seed(0)
    net = UNet(options.width).to(device)
    losses = fit(net, train, options, device, rank, ranks)
    if rank == 0:
        pictures, truths = test.tensors
        with torch.no_grad():
            predictions = torch.cat([net.eval()(part.to(device)).cpu() > 0 for part in pictures.split(32)])
        baseline = dice(pictures > best_threshold(*train.tensors), truths)
        runs.write_metrics(options.output, score=dice(predictions, truths), baseline=baseline)
        (options.output / "losses.txt").write_text("".join(f"{loss}\n" for loss in losses))
        slices.draw(options.output / "pictures", pictures, truths, predictions)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
