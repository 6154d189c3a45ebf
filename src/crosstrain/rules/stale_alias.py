"""A move splits one tensor in two, and the program writes to one and then reads the other.

On a CPU, `.to(device)` returns the tensor itself, so every name for it sees every write. On a GPU it makes a copy.
An alias taken before `model.to(device)`, such as `self.layer.weight.data`, keeps the first weights for ever; weights
tied through `.data` come apart; an in-place update of `state.to(device)` is lost. Nothing raises.

Take the alias after the move, or write to the tensor that is read. If two separate tensors are what you want, say so
with `.clone()`. This is a warning, and there is no repair. Only virtual devices show it.
"""

from __future__ import annotations

from crosstrain.findings.model import Note
from crosstrain.findings.sites import locate
from crosstrain.rules import _words
from crosstrain.rules._inspector import Explanation, Fault, Inspector
from crosstrain.virtual.aliases import StaleRead


def watch(inspector: Inspector) -> None:
    def stale(event: StaleRead) -> None:
        if event.reader.trained:
            return
        move = event.reader.move or event.writer.move

        def explain() -> Explanation:
            return Explanation(
                f"{_words.name(event.tensor, 'a tensor')} misses a write that it would see on a CPU",
                "take the alias after the move, or write to the tensor that is read; use `.clone()` to mean a copy",
                [
                    Note("this move makes a copy, where a CPU keeps one tensor", locate(move)),
                    Note("the other one is written here", locate(event.write)),
                    None if event.reader.move else _words.origin(event.tensor, "the tensor that is read"),
                ],
                cause=move,
            )

        inspector.report("stale-alias", Fault(explain, variant=move, severity="warning"))

    inspector.listen(StaleRead, stale)
