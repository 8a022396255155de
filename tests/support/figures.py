"""Lets a GPU test's figures reach the docs, through `python -m benchmarks.figures`."""

import json

from moejax.utils.memory import device_name


def report(**row):
    """Prints a row of JSON on a line of its own, which `pytest -s` shows."""
    print(f"\n{json.dumps(row | {'device': device_name()})}", flush=True)
