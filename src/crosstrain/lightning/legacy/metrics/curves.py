"""The old metrics that keep every score. Today's functions compute them, once the task is known."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional import classification

from crosstrain.lightning.legacy.metrics.inputs import squeezed, task_of

Options = dict[str, Any]
Pair = tuple[Tensor, Tensor]


def collect(preds: Tensor, target: Tensor, options: Options) -> Pair:
    preds, target = squeezed(preds), squeezed(target)
    if preds.dim() > 2:
        preds = preds.movedim(1, -1).flatten(0, -2)
        target = target.movedim(1, -1).flatten(0, -2) if target.numel() == preds.numel() else target.flatten()
    return preds, target


def _ranks(scores: Tensor) -> Tensor:
    """In the same order and between 0 and 1, so that no softmax is applied, as none was."""
    values, ranks = scores.unique(return_inverse=True)
    return ranks.double() / len(values)  # type: ignore[no-any-return]


def today(name: str, *passed: str, by_rank: bool = False) -> Callable[[Pair, Options], Any]:
    """`passed` are the options that today's function takes too."""

    def finish(pair: Pair, options: Options) -> Any:
        preds, target = pair[0].float(), pair[1].long()
        given = {key: options[key] for key in passed}
        if preds.shape == target.shape and (options.get("num_classes") or 1) == 1:
            preds, target = preds.flatten(), target.flatten()
        task = "binary" if preds.dim() == 1 else task_of(preds, target)
        if task == "binary":
            target = (target == (1 if options.get("pos_label") is None else options["pos_label"])).long()
            given = {key: value for key, value in given.items() if key not in ("average", "multiclass_mode")}
        else:
            given = {key: value for key, value in given.items() if key != "max_fpr"}
            given["num_labels" if task == "multilabel" else "num_classes"] = preds.shape[1]
        result = getattr(classification, f"{task}_{name}")(_ranks(preds) if by_rank else preds, target, **given)
        return result.float() if by_rank else result

    return finish


def hinge(pair: Pair, options: Options) -> Tensor:
    """On the raw scores; today's applies a sigmoid or a softmax first."""
    preds, target = pair
    wanted = target.bool() if preds.dim() == 1 else torch.nn.functional.one_hot(target, preds.shape[1]).bool()
    if preds.dim() == 1 or options["multiclass_mode"] == "one-vs-all":
        margin = torch.where(wanted, preds, -preds)
    else:
        margin = preds[wanted] - preds.masked_fill(wanted, -torch.inf).amax(1)
    return (1 - margin).clamp(min=0).pow(2 if options["squared"] else 1).mean(0)


def area(pair: Pair, options: Options) -> Tensor:
    x, y = pair
    if options["reorder"]:
        x, order = x.sort(stable=True)
        y = y[order]
    return torch.trapezoid(y, x) * (-1 if x[-1] < x[0] else 1)
