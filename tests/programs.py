"""Runs the `crosstrain` command on a program, as a user would."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

COMMAND = [sys.executable, "-m", "crosstrain"]
# Two test processes share two cores.
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}


@dataclass
class Checked:
    status: int
    report: dict
    output: str
    """What the program printed, on either stream."""
    source: str

    @property
    def verdict(self):
        return self.report["verdict"]

    @property
    def findings(self):
        return [finding for finding in self.report["findings"] if finding["severity"] != "info"]

    @property
    def found(self):
        """Each finding's rule and line."""
        return {(finding["rule"], finding["location"] and finding["location"]["line"]) for finding in self.findings}

    @property
    def marked(self):
        """What `found` should be, for a program whose faulty lines end with `# finds: RULE ...`."""
        lines = enumerate(self.source.splitlines(), 1)
        return {(rule, number) for number, line in lines for rule in line.partition("# finds:")[2].split()}

    def finding(self, rule):
        [only] = [finding for finding in self.report["findings"] if finding["rule"] == rule]
        return only


def write(folder, source, name="train.py"):
    """`source` is a program's text, or its path."""
    text = source.read_text() if isinstance(source, Path) else textwrap.dedent(source).lstrip("\n")
    Path(folder, name).write_text(text)
    return text


def crosstrain(folder, *words, **options):
    return _complete([*COMMAND, *words], folder, **options)


def check(folder, source, *flags, arguments=()):
    text = write(folder, source)
    ended = crosstrain(folder, "check", "--format", "json", *flags, "train.py", *arguments)
    assert ended.stdout, ended.stderr
    return Checked(ended.returncode, json.loads(ended.stdout), ended.stderr, text)


def run(folder, source, *flags, arguments=(), **options):
    write(folder, source)
    return crosstrain(folder, "run", *flags, "train.py", *arguments, **options)


def python(folder, source, arguments=(), **options):
    write(folder, source)
    return _complete([sys.executable, "train.py", *arguments], folder, **options)


def _complete(command, folder, env=ENVIRONMENT, input="", **options):
    return subprocess.run(
        command, cwd=folder, env=env, input=input, capture_output=True, text=True, timeout=600, **options
    )
