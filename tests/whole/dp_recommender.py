"""Recommend each shopper's next product with an LSTM, trained by Lightning on two GPUs."""

import ast
import os
import random
import tempfile
from argparse import ArgumentParser

import pandas as pd
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning import loggers as pl_loggers
from torch import nn
from torch.utils.data import DataLoader, Dataset

SHOPPERS, PRODUCTS, WINDOW, SHORTLIST = 60, 120, 8, 14


def write_histories(folder):
    """Rows of shopper, last WINDOW products, next product. Each shopper favours one shelf of ten."""
    rng = random.Random(0)
    for split, rows in (("train", 768), ("validate", 200), ("test", SHOPPERS)):
        with open(os.path.join(folder, f"{split}_{WINDOW}.tsv"), "w") as table:
            for row in range(rows):
                shopper = row % SHOPPERS
                shelf = 10 * (shopper % (PRODUCTS // 10))
                bought = [shelf + rng.randrange(10) for _ in range(WINDOW + 1)]
                table.write(f"{shopper}\t{bought[:-1]}\t{bought[-1]}\n")


class Histories(Dataset):
    def __init__(self, path, unlabelled=False):
        self.table = pd.read_csv(path, delimiter="\t", names=["shopper", "history", "next"], header=None)
        self.unlabelled = unlabelled

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        data = self.table.loc[index]
        shopper = data[0]
        history = torch.LongTensor(ast.literal_eval(data[1]))
        return shopper, history, 0 if self.unlabelled else data[2]


class NextProduct(pl.LightningModule):
    def __init__(self, args=None):
        super().__init__()
        self.save_hyperparameters()
        self.args = args
        self.shopper_vectors = nn.Embedding(args.shoppers, args.vector_size)
        self.product_vectors = nn.Embedding(args.products, args.vector_size)
        self.lstm = nn.LSTM(args.vector_size, args.state_size, num_layers=args.depth)
        self.scorer = nn.Linear(args.state_size + args.vector_size, args.products)
        self.objective = nn.CrossEntropyLoss()
        self.hit_rate = torchmetrics.Accuracy(top_k=SHORTLIST)
        self.recall = torchmetrics.Recall(top_k=SHORTLIST)

    @staticmethod
    def add_model_specific_args(parent):
        parser = ArgumentParser(parents=[parent], add_help=False)
        for name, default in (
            ("vector_size", 16),
            ("state_size", 24),
            ("depth", 3),
            ("shoppers", SHOPPERS),
            ("products", PRODUCTS),
            ("step_size", 0.01),
        ):
            parser.add_argument(f"--{name}", type=type(default), default=default)
        return parser

    def forward(self, pair):
        shoppers, histories = pair
        histories = histories.permute(1, 0)
        print("forward", shoppers.shape, histories.shape)
        states, self.hidden = self.lstm(self.product_vectors(histories))
        return self.scorer(torch.cat((self.shopper_vectors(shoppers), states[-1]), -1))

    def training_step(self, batch, batch_idx):
        shoppers, histories, wanted = batch
        scores = self((shoppers, histories))
        loss = self.objective(scores, wanted)
        chances = scores.softmax(1)
        hit_rate = self.hit_rate(chances, wanted)
        recall = self.recall(chances, wanted)
        for name, value in (("recall", recall), ("hit_rate", hit_rate), ("loss", loss)):
            self.log(f"train/{name}", value, on_step=True, on_epoch=False, prog_bar=False)
        return loss

    def validation_step(self, batch, batch_idx):
        shoppers, histories, wanted = batch
        scores = self((shoppers, histories))
        loss = self.objective(scores, wanted)
        chances = scores.softmax(1)
        hit_rate = self.hit_rate(chances, wanted)
        recall = self.recall(chances, wanted)
        return {"loss": loss, "hit_rate": hit_rate.detach(), "recall": recall.detach()}

    def test_step(self, batch, batch_idx):
        shoppers, histories, _ = batch
        return {"shoppers": shoppers, "shortlist": torch.topk(self((shoppers, histories)), SHORTLIST).indices}

    def training_epoch_end(self, results):
        print("epoch finished")

    def validation_epoch_end(self, results):
        for name in ("loss", "hit_rate", "recall"):
            mean = torch.stack([result[name] for result in results]).mean()
            self.log(f"val/{name}", mean, on_step=False, on_epoch=True, prog_bar=False)

    def test_epoch_end(self, results):
        columns = {name: torch.cat([result[name] for result in results]).tolist() for name in ("shoppers", "shortlist")}
        pd.DataFrame.from_dict(columns).to_csv("lightning_logs/shortlists.csv", index=False)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.args.step_size)

    def setup(self, stage=None):
        self.train_rows = Histories(self.args.train_path)
        self.val_rows = Histories(self.args.val_path)
        self.test_rows = Histories(self.args.test_path, unlabelled=True)

    def batches(self, rows, shuffle):
        return DataLoader(rows, batch_size=self.args.batch_size, shuffle=shuffle, num_workers=self.args.workers)

    def train_dataloader(self):
        return self.batches(self.train_rows, True)

    def val_dataloader(self):
        return self.batches(self.val_rows, False)

    def test_dataloader(self):
        return self.batches(self.test_rows, False)


def main(folder):
    pl.seed_everything(3)
    write_histories(folder)
    parser = NextProduct.add_model_specific_args(ArgumentParser())
    parser.add_argument("--train_path", default=os.path.join(folder, f"validate_{WINDOW}.tsv"))
    parser.add_argument("--val_path", default=os.path.join(folder, f"validate_{WINDOW}.tsv"))
    parser.add_argument("--test_path", default=os.path.join(folder, f"test_{WINDOW}.tsv"))
    parser.add_argument("--run_name", default="next_product")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--max_epochs", type=int, default=2)
    parser.add_argument("--gpus", type=int, default=-1)
    parser.add_argument("--auto_select_gpus", type=bool, default=True)
    parser.add_argument("--log_gpu_memory", type=bool, default=False)
    parser.add_argument("--accelerator", type=str, default="dp")
    args = parser.parse_args("")

    model = NextProduct(args)
    args.val_check_interval = 0.33
    args.progress_bar_refresh_rate = 2
    args.logger = pl_loggers.TensorBoardLogger(os.path.join(folder, "lightning_logs"), name=args.run_name)
    trainer = pl.Trainer.from_argparse_args(args)
    trainer.fit(model)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
