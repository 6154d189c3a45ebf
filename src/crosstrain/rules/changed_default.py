"""A program written for Lightning 1.x relies on a default that has changed without an error.

For example, a model from `from_pretrained` now stays in eval mode, without dropout; a Trainer that names no device
takes every GPU; and a checkpoint that monitors accuracy with no `mode` keeps the worst one.

It is reported only for a program that is evidently old, because it uses a removed API of the same age, and only where
the change makes a difference. `run` restores the old behaviour; `--no-repair changed-default` keeps today's.
"""

from crosstrain.rules import _incidents
from crosstrain.rules._inspector import Inspector


def watch(inspector: Inspector) -> None:
    _incidents.relay(inspector, "changed-default")
