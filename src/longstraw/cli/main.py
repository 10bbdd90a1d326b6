"""The entry point, which chooses the command and turns a user's mistake into one message."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from longstraw import __version__
from longstraw.cli.commands import (
    check,
    doctor,
    dossier,
    export,
    generate,
    goodput,
    needles,
    plan,
    report,
    serve,
    status,
    stop,
    train,
    verify,
)
from longstraw.cli.commands import eval as eval_command
from longstraw.config.files import load_environment
from longstraw.errors import RankFailure, UserError, brief, did_you_mean, exit_code, printable
from longstraw.monitor.streams import dropping_unread_output

COMMANDS = {
    "train": train,
    "status": status,
    "stop": stop,
    "report": report,
    "check": check,
    "plan": plan,
    "goodput": goodput,
    "eval": eval_command,
    "generate": generate,
    "serve": serve,
    "export": export,
    "verify": verify,
    "doctor": doctor,
    "needles": needles,
    "dossier": dossier,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, or else the process's arguments, and return its exit code."""
    if argv is None:
        argv = sys.argv[1:]
    command, *arguments = argv or ["--help"]
    with dropping_unread_output():
        try:
            return _run(command, arguments)
        except (UserError, RankFailure) as error:
            print(f"longstraw: {printable(str(error))}", file=sys.stderr)
            return exit_code(error)
        except KeyboardInterrupt as error:
            print(f"longstraw: {str(error) or 'interrupted'}.", file=sys.stderr)
            return exit_code(error)


def _run(command: str, arguments: Sequence[str]) -> int:
    if command in ("-h", "--help"):
        print(_help())
        return 0
    if command == "--version":
        print(f"longstraw {__version__}")
        return 0
    if command not in COMMANDS:
        hint = did_you_mean(command, COMMANDS)
        raise UserError(f"Unknown command {brief(command)}.{hint} The commands are {', '.join(COMMANDS)}.")
    load_environment(Path(".env"))  # before transformers is imported, which is when it reads HF_HOME
    # On import, bitsandbytes warns of a CPU kernel that the engine turns off, and advises trusting remote code.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return COMMANDS[command].run(arguments) or 0


def _help() -> str:
    commands = "\n".join(f"  {name:<10}{module.SUMMARY}" for name, module in COMMANDS.items())
    return (
        "usage: longstraw COMMAND [...]\n\n"
        "Train language models on very long prompts with the exact gradient.\n\n"
        f"commands:\n{commands}\n\n"
        "`longstraw COMMAND --help` describes one. `longstraw --version` prints the version."
    )
