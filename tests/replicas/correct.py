"""Uses of `nn.DataParallel` that are right on any number of GPUs."""

import threading

import torch
import torchmetrics
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
forwards = []


class Careful(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 8)
        self.rnn = nn.LSTM(8, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.norm = nn.BatchNorm1d(8)
        self.layers = nn.ModuleList([nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Linear(8, 8)])
        nn.utils.parametrizations.weight_norm(self.layers[1])
        self.gains = nn.ParameterList([nn.Parameter(torch.ones(8))])
        self.out = nn.Linear(8, 10, bias=False)
        self.out.weight = self.words.weight
        self.offset = torch.ones(8).cuda()
        self.scale = torch.ones(8)
        self.positions = None
        self.table = torch.zeros(2, 8)
        self.register_buffer("average", torch.zeros(8))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, tokens, lengths, labels=None):
        forwards.append(len(tokens))
        self.device = tokens.device
        self.scale = self.scale.to(self.device)
        if self.positions is None:
            self.positions = torch.arange(tokens.size(1), device=self.device)[:, None]
        if len(self.table) < tokens.size(1):
            self.table = torch.cat([self.table, torch.zeros(tokens.size(1) - len(self.table), 8)])
        self.hidden = self.words(tokens) * self.scale + self.offset.to(self.device) + self.positions
        self.hidden = self.attention(self.hidden + self.table.cuda())
        self.rnn.flatten_parameters()
        steps, _ = self.rnn(self.hidden.transpose(0, 1))
        packed = pack_padded_sequence(steps, lengths.cpu(), enforce_sorted=False)
        x = pad_packed_sequence(self.rnn(packed)[0], batch_first=True, total_length=tokens.size(1))[0]
        x = self.norm(x.transpose(1, 2)).mean(2)
        for layer in self.layers:
            x = layer(x) * self.gains[0]
        x = checkpoint(torch.tanh, x, use_reentrant=False)
        assert next(self.parameters(), x).device == self.device
        self.steps += 1
        self.average.lerp_(x.detach().mean(0).float(), 0.1)
        scores = self.out(x)
        return {"scores": scores, "loss": None if labels is None else nn.functional.cross_entropy(scores, labels)}


model = nn.DataParallel(Careful()).cuda()
accuracy = torchmetrics.Accuracy("multiclass", num_classes=10).cuda()
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler()
sizes = (12, 8, 7, 1)
for size in sizes:
    tokens, lengths, labels = torch.randint(10, (size, 4)), torch.randint(1, 5, (size,)), torch.randint(10, (size,))
    with torch.autocast("cuda", enabled=size == 8):
        result = model(tokens, lengths, labels=labels)
    optimizer.zero_grad()
    scaler.scale(result["loss"].mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    accuracy(result["scores"], labels.cuda())
assert sum(forwards) == sum(sizes) and model.module.steps == len(sizes)
with torch.no_grad():
    model.eval()(torch.ones(6, 4, dtype=torch.long), torch.full((6,), 4))

assert not hasattr(model, "words")
bare = Careful()
try:
    bare.load_state_dict(model.state_dict())
except RuntimeError:
    bare.load_state_dict({key.removeprefix("module."): value for key, value in model.state_dict().items()})


class PassingOn(nn.DataParallel):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


class Meeting(nn.Linear):
    def forward(self, x):
        barrier.wait(timeout=60)
        return super().forward(x)


barrier = threading.Barrier(2)
reversed_order = PassingOn(Meeting(2, 2).to(1), device_ids=[1, 0])
assert reversed_order(torch.ones(4, reversed_order.in_features)).device.index == 1
nn.parallel.data_parallel(nn.Linear(2, 2).cuda(), torch.ones(4, 2).cuda(), range(2)).sum().backward()
time_major = nn.DataParallel(nn.GRU(2, 2).cuda(), dim=1)
time_major(torch.ones(3, 6, 2))[1].sum().backward()
