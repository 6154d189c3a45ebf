"""The predicted peak of each training in h200_memory.csv, against what an H200 allocated with torch 2.11."""

import csv
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def error_of(row: dict[str, str]) -> float:
    arguments = [row[key] for key in ("model", "batch", "size", "precision", "optimizer")]
    command = [sys.executable, "-m", "crosstrain", "check", "--format", "json", HERE / "programs/models.py", *arguments]
    [peak] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["peak_memory"]
    error = peak["bytes"] / int(row["allocated"]) - 1
    print(f"{' '.join(arguments):<30} {int(row['allocated']) / 2**30:6.2f} GiB {error:+6.1%} by {peak['method']}", flush=True)
    return abs(error)


if __name__ == "__main__":
    errors = list(map(error_of, csv.DictReader((HERE / "h200_memory.csv").read_text().splitlines())))
    print(f"median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")
