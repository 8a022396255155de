"""Lets `python -m moejax` stand for the `moejax` command."""

from moejax.cli import main

main()
