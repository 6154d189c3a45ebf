"""Turn a sentence into a vector with DistilBERT on a Gaudi HPU."""

import os
import tempfile

import habana_frameworks.torch.core  # noqa: F401
import torch
from habana_frameworks.torch.utils.library_loader import load_habana_module
from transformers import DistilBertConfig, DistilBertModel, DistilBertTokenizer

load_habana_module()

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] hello good morning a the small red boat on lake ##s".split()


def write_checkpoint(folder):
    """A tiny DistilBERT and its vocabulary, laid out like a downloaded model."""
    torch.manual_seed(0)
    with open(os.path.join(folder, "vocab.txt"), "w") as vocabulary:
        vocabulary.write("\n".join(WORDS) + "\n")
    config = DistilBertConfig(
        vocab_size=len(WORDS), dim=32, hidden_dim=64, n_layers=2, n_heads=2, max_position_embeddings=32
    )
    DistilBertModel(config).save_pretrained(folder)


class SentenceEncoder(torch.nn.Module):
    def __init__(self, folder, size=8):
        super().__init__()
        self.tokenizer = DistilBertTokenizer.from_pretrained(folder)
        self.backbone = DistilBertModel.from_pretrained(folder)
        self.projection = torch.nn.Linear(self.backbone.config.dim, size)

    def forward(self, text):
        tokens = self.tokenizer(text, padding=True, return_tensors="pt")
        if self.projection.weight.is_cuda:
            tokens = tokens.to("cuda")
        states = self.backbone(input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"])[0]
        weights = tokens["attention_mask"].unsqueeze(-1)
        return self.projection((states * weights).sum(1) / weights.sum(1))


with tempfile.TemporaryDirectory() as scratch:
    write_checkpoint(scratch)
    encoder = SentenceEncoder(scratch)

encoder.to("hpu")
with torch.no_grad():
    print(encoder("hello"))
