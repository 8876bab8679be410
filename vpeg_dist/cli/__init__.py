"""The `vpeg` command, which jobs/*.py also call: dispatch, help text and exit status."""

import signal
import sys
import textwrap
from types import FrameType

from vpeg_dist import __version__
from vpeg_dist.cli.commands import COMMANDS
from vpeg_dist.cli.settings_reference import HELP_WIDTH, format_command_settings
from vpeg_dist.utils.errors import VpegError, require_choice
from vpeg_dist.utils.logs import configure_logging
from vpeg_dist.utils.process import configure_process

ERROR_EXIT_STATUS = 2
INTERRUPTED_EXIT_STATUS = 130


def _format_general_help() -> str:
    usage_lines = [f"  {command.usage}" for command in COMMANDS.values()]
    footer = "`vpeg COMMAND --help` lists its keys. Results are written to $VPEG_HOME (~/vpeg)."
    return "\n".join(["Example-guided video prediction.", "", *usage_lines, "", footer])


def _format_command_help(command_name: str) -> str:
    command = COMMANDS[command_name]
    description = textwrap.fill(command.description, HELP_WIDTH)
    return f"{command.usage}\n\n{description}\n{format_command_settings(command_name)}"


def _raise_keyboard_interrupt(signal_number: int, frame: FrameType | None) -> None:
    """Handle SIGTERM like Ctrl-C, so that runs are closed and child processes are terminated."""
    raise KeyboardInterrupt


def main(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments`, which default to `sys.argv[1:]`. Return the exit status."""
    configure_process()
    configure_logging()
    if arguments is None:
        arguments = sys.argv[1:]
    command_name, *command_arguments = arguments or ["--help"]
    try:
        if command_name == "--version":
            print(__version__)
            return 0
        if command_name in ("-h", "--help", "help"):
            print(_format_general_help())
            return 0
        require_choice("command", command_name, COMMANDS)
        if {"-h", "--help"} & set(command_arguments):
            print(_format_command_help(command_name))
            return 0
        signal.signal(signal.SIGTERM, _raise_keyboard_interrupt)
        COMMANDS[command_name].handler(command_arguments)
    except (VpegError, OSError) as error:
        print(f"vpeg: {error}", file=sys.stderr)
        return ERROR_EXIT_STATUS
    except KeyboardInterrupt:
        print("vpeg: stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        return INTERRUPTED_EXIT_STATUS
    return 0
