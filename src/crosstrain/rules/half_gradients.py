"""A `GradScaler` is used on float16 parameters.

"Attempting to unscale FP16 gradients". Mixed precision keeps its parameters in float32, and autocast narrows each
operation. Without a GPU the scaler is switched off, so nothing shows.

Leave the trained parameters in float32: drop `.half()` or `dtype=torch.float16`. There is no repair.
"""

from __future__ import annotations

import torch

from crosstrain.hooks.operations import Failure
from crosstrain.rules import _words
from crosstrain.rules._inspector import Explanation, Fault, Inspector


def diagnose(failure: Failure, inspector: Inspector) -> Fault | None:
    call = failure.call
    if call.name != "_unscale_grads_" or "FP16" not in str(failure.error):
        return None

    def explain() -> Explanation:
        parameters = (parameter for group in call.args[1].param_groups for parameter in group["params"])
        narrow = next(parameter for parameter in parameters if parameter.dtype == torch.float16)
        return Explanation(
            "`GradScaler` does not unscale the gradients of float16 parameters",
            "keep the trained parameters in float32; autocast narrows each operation by itself",
            [_words.origin(narrow, "a float16 parameter")],
            facts={"kind": "half-parameters", "parameter": narrow},
        )

    return Fault(explain, bypass=call.with_argument(4, "allow_fp16", True).run)
