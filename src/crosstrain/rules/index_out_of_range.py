"""An index, token id or class label on the device is out of range.

The CPU raises a plain `IndexError`. A GPU says "CUDA error: device-side assert triggered", often several lines later,
and cannot be used again until the process ends. A probability outside 0 to 1 in `binary_cross_entropy` does the same.

Labels and ids count from 0, and must stay below the number of classes or rows. There is no repair.
"""

from __future__ import annotations

from crosstrain.hooks.operations import Failure
from crosstrain.rules import _words
from crosstrain.rules._inspector import Explanation, Fault, Inspector


def diagnose(failure: Failure, inspector: Inspector) -> Fault | None:
    call, cause = failure.call, failure.error.__cause__
    # Only a virtual device gives the cause. A real one cannot even be asked for the operands' values any more.
    if "device-side assert" not in str(failure.error) or cause is None:
        return None

    def explain() -> Explanation:
        indices = [tensor for tensor in call.tensors() if not tensor.is_floating_point() and tensor.numel()][-1:]
        return Explanation(
            f"{_words.operation(call)} trips a device-side assert: {_words.first_line(cause)}",
            "keep labels and ids from 0 to one less than the number of classes or rows, and probabilities from 0 to 1",
            [_words.origin(t, "the index tensor", f"; it runs from {int(t.min())} to {int(t.max())}") for t in indices],
        )

    return Fault(explain)
