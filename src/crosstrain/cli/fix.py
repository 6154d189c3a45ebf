"""`crosstrain fix`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from crosstrain.cli import check, exit_codes
from crosstrain.cli.arguments import UsageError, program_command
from crosstrain.edits import rounds
from crosstrain.edits.files import ChangedMeanwhile, Files
from crosstrain.edits.ownership import is_read_only, project_folders
from crosstrain.findings import notebooks, text
from crosstrain.findings.report import Report, short_path
from crosstrain.launch.supervisor import rehearse


class _Interrupted(Exception):
    pass


def main(options: argparse.Namespace) -> int:
    command = program_command(options)
    check.require_writable(options.output, command)
    original = Files(project_folders(command))
    try:
        files, report = rounds.fix(original, lambda files: _rehearse(command, options, files), options.unsafe)
    except (_Interrupted, KeyboardInterrupt):
        print("crosstrain: interrupted; no file was changed", file=sys.stderr)
        return exit_codes.INCONCLUSIVE
    _name_read_only_files(report)
    diff = files.diff(original, context=3)
    if not options.diff:
        try:
            files.write()
        except ChangedMeanwhile as error:
            raise UsageError(f"{error} was changed while it was being fixed; no edit was written") from None
        except OSError as error:
            raise UsageError(f"the edits could not be written: {error}") from None
    # What is left is shown at its lines in the edited files.
    for path in files.edited:
        for name, source in files.texts(path).items():
            notebooks.remember(name, source)
    if options.diff and options.format == "text" and not options.output:
        # Standard output is the patch alone.
        sys.stdout.buffer.write(text.plain(diff).encode() if sys.stdout.isatty() else files.patch())
        with contextlib.redirect_stdout(sys.stderr):
            return check.deliver(dataclasses.replace(report, written=False), options)
    return check.deliver(dataclasses.replace(report, written=not options.diff), options)


def _name_read_only_files(report: Report) -> None:
    files = {notebooks.split(finding.location.file)[0] for finding in report.findings if finding.location}
    for file in sorted(files):
        if os.path.isfile(file) and is_read_only(Path(file).resolve()):
            print(f"crosstrain: {short_path(file)} or its folder is read-only, so it is not edited", file=sys.stderr)


def _rehearse(command: list[str], options: argparse.Namespace, files: Files) -> Report:
    with tempfile.TemporaryDirectory(prefix="crosstrain-") as folder, contextlib.ExitStack() as stack:
        drafts = {path: os.path.join(folder, str(number)) for number, path in enumerate(files.edited)}
        for path, draft in drafts.items():
            Path(draft).write_bytes(files.edited[path])
        if drafts:
            print("crosstrain: rehearsing the edited program", file=sys.stderr, flush=True)
            stack.enter_context(_silence())
        settings = dataclasses.replace(check.settings_for(options), drafts=drafts)
        entries, ending = rehearse(command, settings, options.timeout, keep_stdout_free=True)
    if ending.is_interrupted:
        raise _Interrupted
    return check.report_for(options, entries, ending)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The program's own output is shown once."""
    kept = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
