"""Tags a list of terms with a class at each level of an ontology: BERT, with one head for each level.

`--data` is a folder with classes.csv (fine class, coarse class), and train*.csv and val*.csv (fine class, coarse class,
terms). SageMaker's SM_CHANNEL_TRAIN, SM_CHANNEL_VALIDATION, SM_CHANNEL_MODEL and SM_MODEL_DIR set the defaults.
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import fitting
import lightning as L
import runs
import tables
import terms
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics.functional.classification import multiclass_f1_score
from transformers import AutoModel, AutoTokenizer

from crosstrain.data import LengthBucketSampler, collate


class Tagger(L.LightningModule):
    def __init__(self, name: str, classes: list[list[str]], tuned_layers: int) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.bert = AutoModel.from_pretrained(name, add_pooling_layer=False).train().requires_grad_(False)
        self.bert.encoder.layer[-tuned_layers:].requires_grad_()
        self.heads = nn.ModuleList(nn.Linear(self.bert.config.hidden_size, len(names)) for names in classes)

    def forward(self, batch: dict[str, Tensor]) -> list[Tensor]:
        states, mask = self.bert(batch["ids"], attention_mask=batch["mask"]).last_hidden_state, batch["mask"][..., None]
        return [head((states * mask).sum(1) / mask.sum(1)) for head in self.heads]

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        loss = sum(map(nn.functional.cross_entropy, self(batch), batch["classes"]))
        self.log("loss", loss, prog_bar=True)
        return loss

    def predict_step(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        return batch["row"], torch.stack([scores.argmax(1) for scores in self(batch)], 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        tuned = [weight for weight in self.bert.parameters() if weight.requires_grad]
        return torch.optim.AdamW([{"params": tuned}, {"params": self.heads.parameters(), "lr": 3e-3}], lr=2e-4)


def batches(samples: list[tuple[str, list[int]]], name: str, batch_size: int, shuffle: bool) -> DataLoader:
    tokens = AutoTokenizer.from_pretrained(name)([text for text, _ in samples], truncation=True, max_length=48)
    rows = [
        {"row": row, "ids": torch.tensor(ids), "mask": torch.ones(len(ids)), "classes": samples[row][1]}
        for row, ids in enumerate(tokens["input_ids"])
    ]
    buckets = LengthBucketSampler(map(len, tokens["input_ids"]), batch_size, sizes=8, shuffle=shuffle)
    return DataLoader(rows, batch_sampler=buckets, collate_fn=functools.partial(collate, sizes=buckets.sizes))


def tag(trainer: L.Trainer, model: Tagger, samples: list[tuple[str, list[int]]], batch_size: int) -> Tensor:
    rows, guesses = fitting.predict(trainer, model, batches(samples, model.hparams.name, batch_size, shuffle=False))
    # The sampler fills its last batches with repeats.
    return torch.zeros(len(samples), guesses.size(1), dtype=torch.long).index_put((rows,), guesses)


def figures(guesses: Tensor, truths: Tensor, classes: list[list[str]]) -> dict[str, float]:
    found = {}
    for head, guess, truth, names in zip(("fine", "coarse"), guesses.T, truths.T, classes, strict=True):
        found[f"{head}_accuracy"] = (guess == truth).float().mean().item()
        found[f"{head}_f1"] = multiclass_f1_score(guess, truth, max(len(names), 2)).item()
    return found


def read_options() -> argparse.Namespace:
    flags = runs.parser(__doc__, os.environ.get("SM_CHANNEL_TRAIN", "terms"), batch_size=32)
    flags.set_defaults(output=Path(os.environ.get("SM_MODEL_DIR", "output")))
    flags.add_argument(
        "--validation", type=Path, default=os.environ.get("SM_CHANNEL_VALIDATION"), help="val*.csv's folder"
    )
    flags.add_argument(
        "--resume", type=Path, default=os.environ.get("SM_CHANNEL_MODEL"), help="a .ckpt or model.tar.gz"
    )
    flags.add_argument("--predict", type=Path, help="rows of terms, to be tagged in predict.csv")
    flags.add_argument("--mlflow", metavar="URI", help="also log to this MLflow server or database")
    flags.add_argument("--model", default="google-bert/bert-base-cased")
    flags.add_argument("--epochs", type=runs.count, default=1)
    flags.add_argument("--tuned-layers", type=runs.count, default=3, help="how many of the last layers are trained")
    return flags.parse_args()


def main(scratch: Path) -> None:
    options = read_options()
    L.seed_everything(0)
    checkpoint = fitting.last_checkpoint(options.output) or (
        options.resume and terms.checkpoint_in(options.resume, scratch)
    )
    if checkpoint:
        model = Tagger.load_from_checkpoint(checkpoint, map_location="cpu")
    else:
        model = Tagger(options.model, terms.read_classes(terms.files(options.data, "classes")[0]), options.tuned_layers)
    classes = model.hparams.classes
    train = terms.read_labelled(terms.files(options.data, "train"), classes)
    held_out = terms.read_labelled(terms.files(options.validation or options.data, "val"), classes)
    asked = (
        [(terms.joined(row.cells), []) for row in tables.read_rows(options.predict)] if options.predict else held_out
    )
    loggers = [
        CSVLogger(options.output, "logs"),
        *([MLFlowLogger("tagger", tracking_uri=options.mlflow)] if options.mlflow else []),
    ]
    trainer = fitting.make_trainer(
        options.output, max_epochs=options.epochs, logger=loggers, use_distributed_sampler=False
    )
    trainer.fit(model, batches(train, model.hparams.name, options.batch_size, shuffle=True), ckpt_path=checkpoint)
    guesses = tag(trainer, model, held_out, options.batch_size)
    answers = tag(trainer, model, asked, options.batch_size) if options.predict else guesses
    if trainer.is_global_zero:
        truths, majority = (
            torch.tensor([labels for _, labels in held_out]),
            torch.tensor([labels[0] for _, labels in train]).mode(),
        )
        found = figures(guesses, truths, classes)
        for logger in loggers:
            logger.log_metrics(found, trainer.global_step)
            logger.finalize("success")
        baseline = (truths[:, 0] == majority.values).float().mean().item()
        runs.write_metrics(options.output, score=found["fine_accuracy"], baseline=baseline, **found)
        rows = (
            [classes[0][fine], classes[1][coarse], text]
            for (fine, coarse), (text, _) in zip(answers.tolist(), asked, strict=True)
        )
        tables.write_rows(options.output / "predict.csv", [["fine", "coarse", "terms"], *rows])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
