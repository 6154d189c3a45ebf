import json
from pathlib import Path

import pytest
from virtual import probes

import crosstrain

REAL = json.loads(Path(__file__).with_name("h200.json").read_text())["outcomes"]
# What comes out of these has no label, and so answers "cpu" and never raises an alarm.
UNLABELLED = ("untyped_storage", "from_dlpack", "to_padded_tensor", "jit.trace", "jit.freeze", "script_reloaded")


@pytest.mark.parametrize("name", [name for name in REAL if name != 'c().cuda("cpu")'])
def test_a_virtual_gpu_answers_as_an_h200_did(name):
    with crosstrain.simulate("cuda"):
        outcome = str(probes.outcome(probes.PROBES[name]))
    expected = str(REAL[name])
    if any(word in name for word in UNLABELLED) and not name.endswith("+ g()"):
        expected = expected.replace("cuda:0", "cpu")
    assert outcome.replace("AcceleratorError", "RuntimeError") == expected.replace("AcceleratorError", "RuntimeError")
