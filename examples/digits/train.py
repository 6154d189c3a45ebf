"""Classifies pictures of digits. `--data` is a folder with MNIST's four IDX files, compressed or not."""

import fitting
import idx
import lightning as L
import runs
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


class Classifier(L.LightningModule):
    def __init__(self, side: int, classes: int, width: int = 32) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.BatchNorm2d(2 * width), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(2 * width * (side // 4) ** 2, classes)),
        )
        self.val_accuracy = MulticlassAccuracy(classes, average="micro", validate_args=False)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.val_accuracy.update(self.layers(batch[0]), batch[1])
        self.log("val_accuracy", self.val_accuracy, prog_bar=True)

    def predict_step(self, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
        return self.layers(batch[0]).argmax(1), batch[1]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def logistic_regression(train: TensorDataset, test: TensorDataset) -> float:
    (pictures, labels), (test_pictures, test_labels) = train[:10_000], test.tensors
    fitted = LogisticRegression(max_iter=300).fit(pictures.flatten(1).numpy(), labels.numpy())
    return float(fitted.score(test_pictures.flatten(1).numpy(), test_labels.numpy()))


def main() -> None:
    flags = runs.parser(__doc__, "digits", batch_size=50)
    flags.add_argument("--epochs", type=runs.count, default=8)
    flags.add_argument("--width", type=runs.count, default=32)
    options = flags.parse_args()
    L.seed_everything(0)
    known, test = idx.read_split(options.data, "train"), idx.read_split(options.data, "t10k")
    train, validation = random_split(known, [0.9, 0.1])
    model = Classifier(known.tensors[0].size(-1), int(known.tensors[1].max()) + 1, options.width)
    trainer = fitting.make_trainer(options.output, max_epochs=options.epochs)
    loaders = DataLoader(train, options.batch_size, shuffle=True, drop_last=True), DataLoader(validation, 100)
    trainer.fit(model, *loaders, ckpt_path=fitting.last_checkpoint(options.output))
    guesses, labels = fitting.predict(trainer, model, DataLoader(test, 100))
    if trainer.is_global_zero:
        score = (guesses == labels).float().mean().item()
        runs.write_metrics(options.output, score=score, baseline=logistic_regression(known, test))


if __name__ == "__main__":
    main()
