"""The tiny checkpoints in tests/fixtures, and ways to damage a copy of one."""

import functools
import json
import shutil
from pathlib import Path

import jax.numpy  # noqa: F401 - gives NumPy, and so safetensors, a bfloat16.
import numpy as np
from safetensors.numpy import load_file, save_file

import moejax

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = ("granite", "qwen3", "qwen3-mixed")


@functools.cache
def load(name="granite", dtype="float32", cache_bytes=2**22, **options):
    return moejax.load(FIXTURES / name, dtype=dtype, cache_bytes=cache_bytes, **options)


def expected(name):
    return dict(np.load(FIXTURES / name / "expected.npz"))


def copy(name, tmp_path):
    return Path(shutil.copytree(FIXTURES / name, tmp_path / name))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)
