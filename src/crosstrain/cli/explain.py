"""`crosstrain explain`."""

from __future__ import annotations

import argparse

from crosstrain import rules
from crosstrain.cli import exit_codes


def main(options: argparse.Namespace) -> int:
    if options.rule:
        print(f"{options.rule}: {rules.explanation(options.rule)}")
    else:
        width = max(map(len, rules.ids()))
        for rule in rules.ids():
            print(f"{rule:{width}}  {rules.explanation(rule).splitlines()[0]}")
    return exit_codes.PASS
