"""Compares the virtual XLA device with the real torch_xla, on its CPU runtime. `make xla` runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Without the last two, torch_xla asks a cloud's metadata address.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8")
CROSSTRAIN = ["-m", "crosstrain"]
VIRTUAL = [*CROSSTRAIN, "run", "--virtual", "--target", "xla"]
BY_SIZE = ("adaptive_", "interpolate")


def printed(*words: object) -> str:
    return subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, check=True).stdout


def disagreements() -> int:
    real, virtual = (json.loads(printed(*start, HERE / "sweep.py")) for start in ([], VIRTUAL))
    wrong = [probe for probe in real if bool(real[probe]) != bool(virtual[probe])]
    print(f"fallbacks: {len(real) - len(wrong)} of {len(real)} probes agree; {sum(map(bool, real.values()))} fall back")
    for probe in wrong:
        print(f"  {probe}: real {real[probe]}, virtual {virtual[probe]}")
    # The tables go by operator, so they miss a fallback that depends on sizes. They must not invent one.
    wrong = [probe for probe in wrong if virtual[probe] or not any(word in probe for word in BY_SIZE)]
    for widths in ("fixed", "changing"):
        counts = [int(printed(*start, HERE / "shapes.py", widths)) for start in ([], VIRTUAL)]
        report = json.loads(
            printed(*CROSSTRAIN, "check", "--target", "xla", "--format", "json", HERE / "shapes.py", widths)
        )
        is_reported = any(finding["rule"] == "recompilation" for finding in report["findings"])
        print(f"{widths} widths: {counts[0]} real compilations, {counts[1]} virtual; reported: {is_reported}")
        wrong += [widths] * (is_reported != (counts[0] > 4))
    last_line = printed(*CROSSTRAIN, "run", "--target", "xla", HERE / "../../examples/demo/train.py").splitlines()[-1]
    print(f"the CUDA demo on the real runtime: {last_line}")
    return len(wrong) + (float(last_line.split()[-1].rstrip("%")) < 95)


if __name__ == "__main__":
    sys.exit(disagreements() > 0)
