"""Train one model for three steps on "cuda", and print its peak memory in bytes: allocated, then reserved.

    python models.py MODEL BATCH LENGTH_OR_SIDE PRECISION OPTIMIZER [OPTION...]

PRECISION is fp32, bf16 or fp16 (autocast), or pure-bf16. An OPTION is checkpoint, channels-last, accumulate, ddp,
infer or host-memory (also print that, in KiB).
"""

import resource
import sys

import torch
import transformers as hf
from torch import nn


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(58_000, 300)
        self.lstm = nn.LSTM(300, 512, num_layers=3, batch_first=True)
        self.scores = nn.Linear(512, 58_000)

    def forward(self, past):
        return self.scores(self.lstm(self.items(past))[0][:, -1])


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.words = nn.Embedding(20_000, 256)
        self.context = kind(256, 384, num_layers=2, bidirectional=True, dropout=0.1)
        self.tags = nn.Linear(768, 50)

    def forward(self, words):
        return self.tags(self.context(self.words(words.T))[0])


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = hf.T5ForConditionalGeneration(hf.T5Config(use_cache=False))

    def forward(self, words):
        return self.model(words, decoder_input_ids=words)


class UNet(nn.Module):
    def __init__(self, widths=(3, 32, 64, 128, 256)):
        super().__init__()
        pairs = [(widths[level], widths[level + 1]) for level in range(len(widths) - 1)]
        self.down = nn.ModuleList(self.block(a, b) for a, b in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs[:0:-1])
        self.merge = nn.ModuleList(self.block(2 * a, a) for a, _ in pairs[:0:-1])

    @staticmethod
    def block(a, b):
        return nn.Sequential(
            nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(8, b), nn.SiLU(), nn.Conv2d(b, b, 3, padding=1)
        )

    def forward(self, image):
        skips = [self.down[0](image)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        image = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            image = merge(torch.cat([up(image), skips.pop()], 1))
        return image


def convolutions(widths=(3, 64, 64, 128, 128, 64)):
    blocks = [
        nn.Sequential(nn.Conv2d(a, widths[level + 1], 3, padding=1), nn.BatchNorm2d(widths[level + 1]), nn.ReLU(True))
        for level, a in enumerate(widths[:-1])
    ]
    return nn.Sequential(*blocks, nn.Conv2d(64, 12, 1))


def encoder():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6)
    return nn.Sequential(nn.Embedding(20_000, 512), layers, nn.Linear(512, 20_000))


def perceptron():
    blocks = [nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.Dropout(0.1)) for _ in range(4)]
    return nn.Sequential(nn.Embedding(20_000, 2048), *blocks)


def llama(width, layers, **more):
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 64}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False, **more))


TEXT = {
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig()),
    "distilbert": lambda: hf.DistilBertForSequenceClassification(hf.DistilBertConfig()),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)),
    "llama-small": lambda: llama(512, 8),
    "llama-grouped": lambda: llama(1024, 6, num_key_value_heads=4),
    "llama-3b": lambda: llama(3072, 26),
    "llama-7b": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(use_cache=False)),
    "lstm": Recommender,
    "lstm-tagger": lambda: Tagger(nn.LSTM),
    "gru-tagger": lambda: Tagger(nn.GRU),
    "t5": Translator,
    "encoder": encoder,
    "perceptron": perceptron,
}
IMAGE = {
    "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig()),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig()),
    "convnext": lambda: hf.ConvNextForImageClassification(hf.ConvNextConfig()),
    "mobilenet": lambda: hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config()),
    "swin": lambda: hf.SwinForImageClassification(hf.SwinConfig()),
    "segmenter": convolutions,
    "unet": UNet,
}
OPTIMIZERS = {
    "adam": torch.optim.AdamW,
    "fused-adam": lambda weights: torch.optim.AdamW(weights, fused=True),
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.01, momentum=0.9),
}


def build(name, batch, size, precision, options):
    with torch.device("cuda"):
        model = (TEXT | IMAGE)[name]().train("infer" not in options)
        inputs = torch.randint(1, 20_000, (batch, size)) if name in TEXT else torch.randn(batch, 3, size, size)
    if precision == "pure-bf16":
        model.bfloat16()
    if "checkpoint" in options:
        model.gradient_checkpointing_enable()
    if "channels-last" in options:
        model.to(memory_format=torch.channels_last)
    if "ddp" in options:
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(model)
    return model, inputs


def main(name, batch, size, precision, optimizer_name, *options):
    model, inputs = build(name, int(batch), int(size), precision, options)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    for _ in range(3):
        for _ in range(2 if "accumulate" in options else 1):
            with torch.autocast("cuda", narrow, enabled=bool(narrow)), torch.set_grad_enabled("infer" not in options):
                output = model(inputs)
                loss = getattr(output, "logits", output).float().logsumexp(-1).mean()
            del output
            if loss.requires_grad:
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    if "host-memory" in options:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if "ddp" in options:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
