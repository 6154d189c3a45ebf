"""Recommends each user's next item, with an LSTM over their history.

`--data` has rows of user, [past items] and next item, oldest first. Each user's last row is held out.
"""

import fitting
import histories
import lightning as L
import runs
import tables
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from crosstrain.nn import DataParallel

TOP = 14


class Scorer(nn.Module):
    def __init__(self, users: int, items: int, width: int, layers: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width, padding_idx=0)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.scores = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * width, items))
        nn.init.normal_(self.users.weight, std=0.1)

    def forward(self, users: Tensor, past: Tensor) -> Tensor:
        self.lstm.flatten_parameters()
        return self.scores(torch.cat([self.users(users), self.lstm(self.items(past))[0][:, -1]], 1))


class Recommender(L.LightningModule):
    def __init__(self, users: list[str], items: list[str], width: int, layers: int) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.scorer = Scorer(len(users), len(items), width, layers)
        self.splits_batches = False

    def forward(self, users: Tensor, past: Tensor) -> Tensor:
        return (DataParallel(self.scorer) if self.splits_batches else self.scorer)(users, past)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self(*batch[:2]), batch[2])
        self.log("loss", loss, prog_bar=True)
        return loss

    def predict_step(self, batch: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return batch[0], self(*batch[:2])[:, 1:].topk(min(TOP, len(self.hparams["items"]) - 1)).indices + 1, batch[2]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def hit_rate_and_recall(best: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The share of users whose next item is among the best, and the same share averaged over those items."""
    hits = (best == wanted[:, None]).any(1).float()
    by_item = torch.bincount(wanted, hits) / torch.bincount(wanted)
    return hits.mean().item(), by_item.nanmean().item()


def main() -> None:
    flags = runs.parser(__doc__, "histories.tsv", batch_size=256)
    for name, default in (("epochs", 4), ("width", 64), ("layers", 1), ("window", 12)):
        flags.add_argument(f"--{name}", type=runs.count, default=default)
    flags.add_argument("--strategy", choices=("ddp", "dp"), default="ddp", help="how several devices are used")
    options = flags.parse_args()
    L.seed_everything(0)
    if checkpoint := fitting.last_checkpoint(options.output):
        model = Recommender.load_from_checkpoint(checkpoint, map_location="cpu")
        data = histories.read(options.data, options.window, model.hparams.users, model.hparams["items"])
    else:
        data = histories.read(options.data, options.window)
        model = Recommender(data.users, data.items, options.width, options.layers)
    model.splits_batches = options.strategy == "dp"
    devices = 1 if model.splits_batches else "auto"
    logger = TensorBoardLogger(options.output, "tensorboard")
    trainer = fitting.make_trainer(options.output, max_epochs=options.epochs, devices=devices, logger=logger)
    trainer.fit(model, DataLoader(data.train, options.batch_size, shuffle=True), ckpt_path=checkpoint)
    users, best, wanted = fitting.predict(trainer, model, DataLoader(data.test, options.batch_size))
    if trainer.is_global_zero:
        score, recall = hit_rate_and_recall(best, wanted)
        popular = torch.bincount(data.train.tensors[2]).argsort(descending=True)[None, :TOP]
        logger.log_metrics({"hit_rate": score, "recall": recall}, trainer.global_step)
        logger.finalize("success")
        runs.write_metrics(options.output, score=score, baseline=hit_rate_and_recall(popular, wanted)[0], recall=recall)
        ranked = sorted(zip(users.tolist(), best.tolist(), strict=True))
        rows = ([data.users[user], *(data.items[item] for item in items)] for user, items in ranked)
        tables.write_rows(options.output / "predict.csv", [["user", *range(1, best.size(1) + 1)], *rows])


if __name__ == "__main__":
    main()
