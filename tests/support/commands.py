"""The `moejax` command, parsed without being run."""

import typer

from moejax.cli import app

ROOT_COMMAND = typer.main.get_command(app)


def check_flags(words):
    """Raises unless the words name a command, and its flags and arguments."""
    command = ROOT_COMMAND
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context(command.name, list(words))
