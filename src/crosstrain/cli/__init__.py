"""The `crosstrain` command."""

from __future__ import annotations

import importlib
import os
import sys
import traceback

from crosstrain.cli import exit_codes
from crosstrain.cli.arguments import UsageError, parse


def main() -> int:
    options = parse(sys.argv[1:])
    try:
        if os.name != "posix" and options.command not in ("env", "explain"):
            raise UsageError("crosstrain needs Linux or macOS; on Windows, use WSL")
        # Only the chosen command is loaded, so that `--help` and `explain` answer at once.
        status: int = importlib.import_module(f"crosstrain.cli.{options.command}").main(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"crosstrain {options.command}: error: {error}", file=sys.stderr)
        return exit_codes.USAGE
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return exit_codes.INCONCLUSIVE
    except Exception:
        print(f"{traceback.format_exc()}This is a bug in crosstrain.", file=sys.stderr)
        return exit_codes.OWN_BUG
    return status
