"""Picks the command, and turns the failures that a user can mend into a line of text and an exit status."""

import argparse
import sys
from collections.abc import Sequence

import attnkern
from attnkern._errors import InputError
from attnkern.cli import _attribute, _probe

_RESUME = "Finished work is kept, and the same command takes it up again."


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="attnkern", description="Fused attention with interventions.")
    parser.add_argument("--version", action="version", version=f"attnkern {attnkern.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _probe.add(commands)
    _attribute.add(commands)
    about = "show which backends work on this machine, and why any do not"
    commands.add_parser("doctor", help=about, description=about).set_defaults(run=_doctor)

    options = vars(parser.parse_args(argv))
    try:
        return options.pop("run")(**options)
    except KeyboardInterrupt:
        return _fail(f"interrupted. {_RESUME}", 130)
    except (InputError, OSError) as error:
        return _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch reports this as a plain RuntimeError.
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "allocate memory")):
            return _fail("out of memory. Run it again with a smaller --batch-size; finished work is kept.")
        raise


def _doctor() -> int:
    from attnkern._doctor import doctor

    return 0 if doctor() else 1


def _fail(message: str, status: int = 1) -> int:
    print(f"attnkern: {message}", file=sys.stderr)
    return status
