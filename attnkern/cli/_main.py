"""Picks the command, and turns the failures that a user can mend into a line of text and an exit status."""

import argparse
import errno
import io
import os
import re
import sys
from collections.abc import Sequence

import attnkern
from attnkern._core.errors import InputError, first_line, is_disk_full, is_out_of_memory
from attnkern.cli import _attribute, _probe, _report, _sweep, _train, _tune, _view

_RESUME = "Finished work is kept, and the same command takes it up again."


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="attnkern", description="Fused attention with interventions.")
    parser.add_argument("--version", action="version", version=f"attnkern {attnkern.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    _view.add(commands)
    _probe.add(commands)
    _attribute.add(commands)
    _report.add(commands)
    _train.add(commands)
    _sweep.add(commands)
    _tune.add(commands)
    about = "show which backends work on this machine, and why any do not"
    commands.add_parser("doctor", help=about, description=about).set_defaults(run=_doctor)

    options = vars(parser.parse_args(argv))
    command = options.pop("command", None)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result is not lost to a terminal that lacks one of its characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = options.pop("run")(**options)
        sys.stdout.flush()  # so that a closed pipe shows here
        return status
    except KeyboardInterrupt:
        return _fail(f"interrupted. {_RESUME}", 130)
    except BrokenPipeError:  # as after `| head`. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (message := _explain(error, command)) is None:
            raise
        return _fail(_with_flags(message, commands.choices[command]))


def _with_flags(message: str, command: argparse.ArgumentParser) -> str:
    """The library names a setting by its keyword, in backticks. Here the user knows it by its flag."""
    flags = {action.dest: action.option_strings[0] for action in command._actions if action.option_strings}
    flags["overwrite"] = "--overwrite"  # `report` lacks it, but may refer to that of the run's own command
    return re.sub(r"`(\w+)`", lambda found: flags.get(found[1], found[0]), message)


def _explain(error: Exception, command: str) -> str | None:
    """`None` for a fault of attnkern's own, which keeps its traceback."""
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error) and command == "view":
        return "out of memory. Give fewer --layers, a smaller --top-k, or a shorter text."
    if is_out_of_memory(error):
        return (
            "out of memory. Free some, or give a smaller --batch-size. Finished work is kept, "
            "but training at another batch size is a new run."
        )
    if is_disk_full(error):
        return f"the disk is full. Make room for the run's folder, and for temporary files (TMPDIR). {_RESUME}"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        name = error.filename or "a file"
        return f"cannot use {name}: {error.strerror}. Change its permissions, or work in another folder. {_RESUME}"
    if isinstance(error, OSError):
        return f"{first_line(error)} Check that file or device. {_RESUME}"
    return None


def _doctor() -> int:
    from attnkern._machine.doctor import doctor

    return 0 if doctor() else 1


def _fail(message: str, status: int = 1) -> int:
    print(f"attnkern: {message}", file=sys.stderr)
    return status
