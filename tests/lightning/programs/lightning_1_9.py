"""Written for Lightning 1.9. Prints, for each scene, the hooks in order, what was logged and the final weights."""

import argparse
import json
import sys
import tempfile

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers.logger import Logger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

events = []


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def note(*parts):
    events.append(plain(parts))


def loader(rows=12, seed=0, shuffle=False):
    inputs = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=4, shuffle=shuffle)


class Notebook(Logger):
    name = version = "notebook"

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        note("logged", step, metrics)


class Witness(pl.Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx):
        note("callback.on_validation_batch_end", outputs, batch_idx, dataloader_idx)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        note("callback.on_train_batch_end", outputs, batch_idx, trainer.global_step)

    def on_before_optimizer_step(self, trainer, module, optimizer, opt_idx):
        note("callback.on_before_optimizer_step", opt_idx)


def witness(owner, hook):
    def method(self, *args, **kwargs):
        note(f"{owner.__name__}.{hook}")

    setattr(owner, hook, method)


class Base(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.3), nn.Linear(3, 1))

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Hooks(Base):
    def __init__(self):
        super().__init__()
        # As `from_pretrained` leaves a model.
        self.net.eval()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train", loss, on_epoch=True)
        note("training_step", self.net.training)
        return {"loss": loss, "index": batch_idx}

    def training_step_end(self, output):
        note("training_step_end", output)
        return {**output, "loss": 0.5 * output["loss"]}

    def training_epoch_end(self, outputs):
        note("training_epoch_end", outputs)
        self.log("train_mean", torch.stack([output["loss"] for output in outputs]).mean())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(batch) if batch_idx != 1 else None

    def validation_step_end(self, output):
        note("validation_step_end", output)
        self.log("ended", 1.0, batch_size=4)

    def validation_epoch_end(self, outputs):
        note("validation_epoch_end", outputs)
        self.log("val_loss", torch.tensor(plain(outputs)).mean())

    def test_step(self, batch, batch_idx):
        return {"error": self.loss(batch)}

    def test_epoch_end(self, outputs):
        note("test_epoch_end", outputs)
        self.log("test_loss", sum(output["error"] for output in outputs))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def on_predict_epoch_end(self, results):
        note("on_predict_epoch_end", results)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_idx, closure, on_tpu=False, using_lbfgs=False):
        note("optimizer_step", epoch, batch_idx, optimizer_idx, on_tpu, using_lbfgs)
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_idx, closure)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer, optimizer_idx):
        note("optimizer_zero_grad", optimizer_idx)
        optimizer.zero_grad()

    def backward(self, loss, optimizer, optimizer_idx):
        note("backward", type(optimizer).__name__, optimizer_idx)
        loss.backward()

    def configure_gradient_clipping(self, optimizer, optimizer_idx, gradient_clip_val, gradient_clip_algorithm):
        note("configure_gradient_clipping", optimizer_idx, gradient_clip_val)
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def lr_scheduler_step(self, scheduler, optimizer_idx, metric):
        note("lr_scheduler_step", optimizer_idx)
        scheduler.step()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


for stage in ("train", "validation", "test"):
    for moment in ("start", "epoch_start", "epoch_end", "end"):
        witness(Witness, f"on_{stage}_{moment}")
        witness(Hooks, f"on_{stage}_{moment}")
for hook in ("on_fit_start", "on_fit_end", "on_train_batch_start", "on_save_checkpoint", "on_after_backward"):
    witness(Witness, hook)
    witness(Hooks, hook)


class Adversaries(Base):
    def __init__(self, frequencies=None):
        super().__init__()
        self.critic, self.frequencies = nn.Linear(1, 1), frequencies

    def training_step(self, batch, batch_idx, optimizer_idx):
        note("training_step", batch_idx, optimizer_idx, self.critic.weight.requires_grad)
        loss = (self.critic(self.net(batch[0])) - optimizer_idx).square().mean()
        self.log(f"loss_{optimizer_idx}", loss)
        return loss

    def training_epoch_end(self, outputs):
        note("training_epoch_end", outputs)

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), lr=0.05) for part in (self.net, self.critic)]
        if self.frequencies:
            return [{"optimizer": one, "frequency": n} for one, n in zip(optimizers, self.frequencies, strict=True)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in optimizers]


class Manual(Adversaries):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for index, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer, index)
            loss = (self.critic(self.net(batch[0])) - index).square().mean()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(index)
        return {"loss": loss}


class Recurrent(Base):
    truncated_bptt_steps = 2

    def __init__(self):
        super().__init__()
        self.net = nn.GRU(1, 1, batch_first=True)

    def training_step(self, batch, batch_idx, hiddens):
        outputs, hiddens = self.net(batch[0], hiddens)
        return {"loss": F.mse_loss(outputs, batch[1]), "hiddens": hiddens}

    def training_epoch_end(self, outputs):
        note("training_epoch_end", outputs)


class Pairs(Base):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["short"]) + self.loss(batch["long"])


def make_trainer(folder, **options):
    parser = pl.Trainer.add_argparse_args(argparse.ArgumentParser())
    flags = parser.parse_args("--gpus 0 --max_epochs 2 --log_every_n_steps 1 --enable_progress_bar false".split())
    options = {"callbacks": [Witness()], "enable_model_summary": False, **options}
    return pl.Trainer.from_argparse_args(flags, logger=Notebook(), default_root_dir=folder, **options)


def every_hook(folder):
    model = Hooks()
    trainer = make_trainer(folder, gradient_clip_val=0.5, accumulate_grad_batches={1: 2}, track_grad_norm=2)
    trainer.fit(model, loader(shuffle=True), loader(seed=1))
    note(trainer.test(model, loader(seed=2), verbose=False), trainer.predict(model, loader(4)))
    return model


def several_loaders(folder):
    trainer = make_trainer(folder, max_epochs=1, val_check_interval=2)
    trainer.fit(model := Hooks(), loader(16), [loader(seed=1), loader(seed=2)])
    return model


def resuming(folder):
    keeper = pl.callbacks.ModelCheckpoint(folder, monitor="val_loss")
    make_trainer(folder, max_epochs=1, callbacks=[keeper]).fit(Hooks(), loader(), loader(seed=1))
    trainer = make_trainer(folder, resume_from_checkpoint=keeper.best_model_path)
    trainer.fit(model := Hooks(), loader(), loader(seed=1))
    note(trainer.current_epoch, trainer.global_step)
    return model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)


def fitting(make, data=loader, **options):
    def scene(folder):
        make_trainer(folder, **options).fit(model := make(), data())
        return model

    return scene


def sequences():
    steps = torch.randn(4, 4, 1)
    return DataLoader(TensorDataset(steps, steps.cumsum(1)), batch_size=2)


SCENES = {
    "every hook": every_hook,
    "several loaders": several_loaders,
    "resuming": resuming,
    "two optimizers": fitting(Adversaries),
    "two optimizers that accumulate": fitting(Adversaries, accumulate_grad_batches=2),
    "optimizer frequencies": fitting(lambda: Adversaries([2, 1])),
    "manual optimisation": fitting(Manual),
    "truncated backpropagation": fitting(Recurrent, sequences),
    "shortest loader": fitting(
        Pairs, lambda: {"short": loader(8), "long": loader(16)}, multiple_trainloader_mode="min_size"
    ),
}

results = {}
for name, scene in SCENES.items():
    events = []
    pl.seed_everything(0)
    with tempfile.TemporaryDirectory() as scratch:
        results[name] = {"events": events, "weights": plain(scene(scratch).state_dict())}
with open(sys.argv[1], "w") as file:
    json.dump(results, file, default=int)
