"""Classify digit pictures with Lightning on Graphcore IPUs."""

import poptorch  # noqa: F401
import pytorch_lightning as pl
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

STROKES = {
    "a": (4, 7, 8, 20),
    "b": (4, 15, 17, 20),
    "c": (13, 24, 17, 20),
    "d": (21, 24, 8, 20),
    "e": (13, 24, 8, 11),
    "f": (4, 15, 8, 11),
    "g": (13, 16, 8, 20),
}
GLYPHS = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]


def draw_digits(count, seed):
    """Noisy, shifted seven-segment digits, 1 x 28 x 28, scaled the way MNIST usually is."""
    rng = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, (count,), generator=rng)
    pictures = torch.zeros(count, 1, 28, 28)
    for index, label in enumerate(labels.tolist()):
        down, right = torch.randint(-1, 2, (2,), generator=rng).tolist()
        for stroke in GLYPHS[label]:
            top, bottom, left, end = STROKES[stroke]
            pictures[index, 0, top + down : bottom + down, left + right : end + right] = 1.0
    pictures += 0.1 * torch.randn(pictures.shape, generator=rng)
    return TensorDataset((pictures.clamp(0, 1) - 0.1307) / 0.3081, labels)


class DigitReader(pl.LightningModule):
    def __init__(self, width: int = 128, step_size: float = 1e-4):
        super().__init__()
        self.save_hyperparameters()
        self.body = torch.nn.Linear(784, self.hparams.width)
        self.head = torch.nn.Linear(self.hparams.width, 10)

    def forward(self, pictures):
        features = torch.relu(self.body(pictures.view(pictures.size(0), -1)))
        return torch.relu(self.head(features))

    def share_correct(self, batch):
        pictures, labels = batch
        hits = torch.eq(torch.argmax(self(pictures), -1), labels)
        return torch.sum(hits.to(torch.float32)) / len(labels)

    def training_step(self, batch, batch_idx):
        pictures, labels = batch
        return F.cross_entropy(self(pictures), labels)

    def validation_step(self, batch, batch_idx):
        return self.share_correct(batch)

    def test_step(self, batch, batch_idx):
        return self.share_correct(batch)

    def validation_epoch_end(self, shares):
        self.log("val_acc", torch.stack(shares).mean(), prog_bar=True)

    def test_epoch_end(self, shares):
        self.log("test_acc", torch.stack(shares).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.step_size)


digits = DataLoader(draw_digits(1200, seed=0), batch_size=10, shuffle=True)
reader = DigitReader()
print(reader)

trainer = pl.Trainer(max_epochs=2, accelerator="ipu", devices="auto")
trainer.fit(reader, datamodule=digits)
