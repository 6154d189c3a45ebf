"""Samples differ in size, and the loader's collate function cannot join them in one batch.

"stack expects each tensor to be equal size", or "each element in list of batch should be of equal size". The finding
names a sample, the field inside it and both sizes. A batch size of 1 hides the fault.

Give the loader `collate_fn=crosstrain.data.collate`, which pads, or cut the samples to one size. `run --repair
ragged-samples` pads at the end: strings with "", integer labels with -100 so that they stay out of the loss, and the
rest with 0. The model sees the padding, which is why this repair must be asked for.
"""

from __future__ import annotations

import functools

from crosstrain.hooks import named_calls
from crosstrain.hooks.operations import Failure
from crosstrain.hooks.samples import Spoilt
from crosstrain.remedies import batching
from crosstrain.rules import _samples, _spoilt
from crosstrain.rules._inspector import Fault, Inspector


def watch(inspector: Inspector) -> None:
    # For all the rules about samples, as one batch may have several faults.
    inspector.listen(Spoilt, lambda event: _spoilt.examine(event, inspector.is_rehearsal))


def diagnose(failure: Failure, inspector: Inspector) -> Fault | None:
    if (found := _samples.diagnosed(failure, ["length"])) is None:
        return None
    help = "pad with `collate_fn=crosstrain.data.collate`, or give every sample the same size"
    return _samples.fault(*found, help, functools.partial(_follow_padding, inspector), kind="collate", options={})


@functools.cache
def _follow_padding(inspector: Inspector) -> None:
    def adapt(event: named_calls.Calling) -> None:
        if event.call.name in batching.TAKE_LABELS:
            event.call = batching.without_label_padding(event.call)

    if not inspector.is_rehearsal:
        named_calls.ask_for(batching.TAKE_LABELS)
        inspector.listen(named_calls.Calling, adapt)
