"""Writes the tables in `crosstrain/targets` from the recordings: `python -m oracle.derive`. Needs no GPU.

With `--hold-out` a fifth of the calls is left out, for `python -m oracle.replay --held-out` to judge the tables by.
"""

from __future__ import annotations

import csv
import sys
import warnings
from pathlib import Path

from crosstrain import targets
from oracle import autocast_table, dtype_table, natives, placement_table, recording


def write(table: str, rows: list[dict[str, str]]) -> None:
    with Path(targets.__file__).with_name(f"{table}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    entries = [entry for path in recording.COMMITTED for entry in recording.load(path)]
    if "--hold-out" in sys.argv:
        entries = [entry for entry in entries if not recording.is_held_out(entry)]
    found = [native for entry in entries if (native := natives.find(entry))]
    write("cuda_autocast", autocast_table.rows())
    write("cuda_placement", placement_table.rows(found))
    write("cuda_dtypes", dtype_table.rows(found))
