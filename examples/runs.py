"""The flags and the files that every example has."""

import argparse
import json
from pathlib import Path

DEFAULT_DATA = Path(__file__).resolve().parent / ".data"


def parser(description: str | None, data: str, batch_size: int) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--output", type=Path, default=Path("output"), help="where results and checkpoints go")
    flags.add_argument("--data", type=Path, default=DEFAULT_DATA / data)
    flags.add_argument("--batch-size", type=count, default=batch_size, help="for each device")
    return flags


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def write_metrics(output: Path, **metrics: object) -> None:
    output.mkdir(parents=True, exist_ok=True)
    (output / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
    print(json.dumps(metrics))
