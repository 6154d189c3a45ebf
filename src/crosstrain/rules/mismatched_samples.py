"""Samples differ in their keys, types, channels or number of axes, so no padding makes a batch of them.

A grey picture among colour ones, an optional key, a field that is None or a string in a few rows. torch says
"KeyError", "stack expects each tensor to be equal size" or "must be real number", and names no sample.

Make `__getitem__` return the same structure for every index: convert pictures with `.convert("RGB")`, and fill in what
is missing. `run --repair mismatched-samples` leaves the odd samples out, and says how many they were.
"""

from __future__ import annotations

from crosstrain.hooks.operations import Failure
from crosstrain.rules import _samples
from crosstrain.rules._inspector import Fault, Inspector

_HELP = {
    "none": "give the field a value in every sample, or leave such samples out of the data set",
    "keys": "give every sample the same keys, with a default where there is no value",
    "type": "convert the field to one type in every sample",
    "dtype": "convert the field to one dtype in every sample",
    "axes": 'give every sample the same layout; for pictures, use `.convert("RGB")`',
    "channels": 'convert every picture to the same channels, as with `.convert("RGB")`',
}


def diagnose(failure: Failure, inspector: Inspector) -> Fault | None:
    if (found := _samples.diagnosed(failure, _HELP)) is None:
        return None
    kind = found[1].kind
    return _samples.fault(*found, _HELP[kind], _samples.skipping("mismatched-samples", *found, inspector), kind=kind)
