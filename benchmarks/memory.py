"""The predicted peak of each training in h200_memory.csv, against what an H200 allocated with torch 2.11.

Name a set, `first` or `second`, to take only that one.
"""

import csv
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CHECK = [sys.executable, "-m", "crosstrain", "check", "--format", "json", str(HERE / "programs/models.py")]


def error_of(arguments: str, allocated: int) -> float:
    [peak] = json.loads(subprocess.run([*CHECK, *arguments.split()], capture_output=True).stdout)["peak_memory"]
    error = peak["bytes"] / allocated - 1
    print(f"{arguments:<48} {allocated / 2**30:6.2f} GiB {error:+6.1%} by {peak['method']}", flush=True)
    return abs(error)


if __name__ == "__main__":
    rows = list(csv.DictReader((HERE / "h200_memory.csv").read_text().splitlines()))
    for name in sys.argv[1:] or ("first", "second"):
        errors = [error_of(row["arguments"], int(row["allocated"])) for row in rows if row["set"] == name]
        print(f"{name} set of {len(errors)}: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")
