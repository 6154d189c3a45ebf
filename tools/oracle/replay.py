"""Makes the recorded trials on a virtual GPU, and lists those that end otherwise: `python -m oracle.replay`.

With `--held-out`, only the fifth of the calls that `python -m oracle.derive --hold-out` leaves out.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections import Counter

import torch

import crosstrain
from oracle import recording
from oracle.record import record
from oracle.recording import Entry


def main(entries: list[Entry]) -> None:
    blank = [{**entry, "outcomes": {}, "messages": {}, "trials": list(entry["outcomes"])} for entry in entries]
    with crosstrain.simulate("cuda"):
        # This imports much of the compiler, once for all the workers that crashes make it start.
        torch.use_deterministic_algorithms(False)
        record(blank, 2, math.inf, on_host=())
    made, agreed = Counter[str](), Counter[str]()
    for real, virtual in zip(entries, blank, strict=True):
        for trial, outcome in real["outcomes"].items():
            made[kind := trial.split(":")[0]] += 1
            agreed[kind] += outcome == virtual["outcomes"][trial]
            if outcome != virtual["outcomes"][trial]:
                message = real.get("messages", {}).get(trial) or virtual["messages"].get(trial, "")
                print(real.get("call") or real["probe"], trial, outcome, virtual["outcomes"][trial], message, sep="\t")
    for kind, count in made.items():
        print(f"{kind}: {agreed[kind]} of {count}, {agreed[kind] / count:.2%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    recorded = [entry for path in recording.COMMITTED for entry in recording.load(path)]
    main(list(filter(recording.is_held_out if "--held-out" in sys.argv else None, recorded)))
