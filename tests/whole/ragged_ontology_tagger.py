"""Tag a column of terms with a fine and a coarse ontology class: BERT with two heads, on one GPU."""

import csv
import importlib
import os
import random
import tarfile
import tempfile
from argparse import ArgumentParser

import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset
from transformers import BertConfig, BertModel, BertPreTrainedModel, BertTokenizer

CLASSES = {"Poet": "Person", "Runner": "Person", "River": "Place", "Tower": "Place", "Moth": "Animal"}
NAMES = ["Alda", "Borin", "Cemre", "Dovi\u0107", "Elko", "Fi\u0161er", "Garn", "Hol\u010d"]


def write_inputs(folder):
    """Tab-separated tables (fine class, coarse class, terms...) and a tiny cased BERT."""
    rng = random.Random(0)

    def table(name, rows):
        with open(os.path.join(folder, name), "w", encoding="ascii", errors="backslashreplace") as out:
            out.writelines("\t".join(row) + "\n" for row in rows)

    def row(length, spell=str):
        fine = rng.choice(sorted(CLASSES))
        return [fine, CLASSES[fine]] + [f"{rng.choice(NAMES)} {spell(fine.lower())}" for _ in range(length)]

    def misspell(word):
        return word[:-2] + word[-1] + word[-2]

    table("classes.csv", CLASSES.items())
    table("train.csv", [row(4) for _ in range(48)])
    table("train_misspelt.csv", [row(rng.randint(5, 8), misspell) for _ in range(16)])
    table("val.csv", [row(4) for _ in range(16)])

    kinds = [fine.lower() for fine in CLASSES]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ","] + NAMES + kinds + [misspell(kind) for kind in kinds]
    bert = os.path.join(folder, "bert")
    config = BertConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
    )
    BertModel(config).save_pretrained(bert)
    with open(os.path.join(bert, "vocab.txt"), "w", encoding="utf-8") as vocabulary:
        vocabulary.write("\n".join(words) + "\n")


def read_table(path):
    with open(path, encoding="utf-8", newline="") as source:
        return list(csv.reader(source, delimiter="\t"))


class TermColumns(Dataset):
    def __init__(self, paths, class_map):
        self.rows = [row for path in paths for row in read_table(path)]
        self.class_map = class_map

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        labels = [level[name] for level, name in zip(self.class_map, row, strict=False)]
        return row[2:], labels


class TermData(pl.LightningDataModule):
    def __init__(self, data_dir: str = ".", batch_size: int = 8):
        super().__init__()
        self.data_dir, self.batch_size = data_dir, batch_size
        levels = zip(*read_table(os.path.join(data_dir, "classes.csv")), strict=False)
        self.class_map = [{name: code for code, name in enumerate(sorted(set(level)))} for level in levels]
        self.num_classes = [len(level) for level in self.class_map]

    def columns(self, *names):
        return TermColumns([os.path.join(self.data_dir, name) for name in names], self.class_map)

    def train_dataloader(self):
        rows = self.columns("train.csv", "train_misspelt.csv")
        return DataLoader(rows, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.columns("val.csv"), batch_size=self.batch_size)


class BertWithHeads(BertPreTrainedModel):
    def __init__(self, config, num_classes):
        super().__init__(config)
        self.bert = BertModel(config)
        self.classifiers = nn.ModuleList(nn.Linear(config.hidden_size, count) for count in num_classes)
        self.init_weights()

    def forward(self, **tokens):
        pooled = self.bert(**tokens)[1]
        return [classifier(pooled) for classifier in self.classifiers]


class Tagger(pl.LightningModule):
    def __init__(self, bert_dir, step_size, num_classes, class_map, **other):
        super().__init__()
        self.save_hyperparameters()
        self.tokenizer = BertTokenizer.from_pretrained(bert_dir, do_lower_case=False)
        self.model = BertWithHeads.from_pretrained(bert_dir, num_classes=num_classes)
        self.valid_acc = torchmetrics.Accuracy()
        self.valid_f1 = torchmetrics.F1(num_classes=max(num_classes))
        self.valid_acc_multi = nn.ModuleList(torchmetrics.Accuracy() for _ in num_classes)

    def forward(self, terms):
        texts = [", ".join(column) for column in zip(*terms, strict=False)]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        return self.model(**tokens.to(self.device))

    def training_step(self, batch, batch_idx):
        terms, labels = batch
        loss = sum(
            nn.functional.cross_entropy(scores, wanted) for scores, wanted in zip(self(terms), labels, strict=False)
        )
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        terms, labels = batch
        guesses = [scores.argmax(-1).squeeze() for scores in self(terms)]
        self.valid_acc(torch.cat(guesses), torch.cat(labels))
        self.valid_f1(torch.cat(guesses), torch.cat(labels))
        for metric, guess, wanted in zip(self.valid_acc_multi, guesses, labels, strict=False):
            metric(guess, wanted)

    def validation_epoch_end(self, outputs):
        score = (self.valid_acc + self.valid_f1) / 2
        print("validation score", score.compute().item())
        score.reset()
        self.log("valid_acc", self.valid_acc.compute())
        self.log("valid_f1", self.valid_f1.compute())
        self.log("valid_score", score.compute())
        for level, metric in enumerate(self.valid_acc_multi):
            self.log(f"valid_acc_{level}", metric.compute())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.step_size)


def read_options(words, folder):
    parser = pl.Trainer.add_argparse_args(ArgumentParser())
    parser.add_argument("--seed", type=int, default=5)
    parser.add_argument("--logging", default="TensorBoardLogger")
    parser.add_argument("--data_dir", default=folder)
    parser.add_argument("--bert_dir", default=os.path.join(folder, "bert"))
    parser.add_argument("--output_dir", default=os.path.join(folder, "output"))
    parser.add_argument("--archive", default=None)
    parser.add_argument("--start_from", default=None)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--step_size", type=float, default=3e-3)
    return parser.parse_args(words)


def train(words, folder):
    args = read_options(words, folder)
    pl.seed_everything(args.seed)
    write_inputs(folder)
    logger_class = getattr(importlib.import_module("pytorch_lightning.loggers"), args.logging)
    loggers = [
        logger_class(save_dir=os.path.join(args.output_dir, "logs")),
        pl.loggers.CSVLogger(save_dir=os.path.join(args.output_dir, "tables")),
    ]

    data = TermData.from_argparse_args(args)
    if args.archive:
        with tarfile.open(args.archive, "r:gz") as archive:
            archive.extractall(args.data_dir)
    if args.start_from:
        tagger = Tagger.load_from_checkpoint(os.path.join(args.data_dir, args.start_from))
    else:
        tagger = Tagger(**vars(args), num_classes=data.num_classes, class_map=data.class_map)

    keeper = pl.callbacks.ModelCheckpoint(
        os.path.join(args.output_dir, "checkpoints"), save_last=True, save_weights_only=True
    )
    trainer = pl.Trainer.from_argparse_args(args, callbacks=[keeper], logger=loggers)
    trainer.fit(tagger, data)
    trainer.save_checkpoint(os.path.join(args.output_dir, "last.ckpt"), weights_only=True)


if __name__ == "__main__":
    options = "--gpus 1 --max_epochs 6 --gradient_clip_val 0.5 --log_gpu_memory True --progress_bar_refresh_rate 2"
    with tempfile.TemporaryDirectory() as scratch:
        train(options.split(), scratch)
