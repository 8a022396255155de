"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import dataclasses
import glob
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from moejax_checkpoints.config_json import ConfigJson
from moejax_kernels.errors import CheckpointError, brief, reported_as

CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG = "config.json", "params.json", "hf_quant_config.json"
GENERATION_CONFIG = "generation_config.json"
CONFIGS = CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG, GENERATION_CONFIG
MANIFEST = "moejax.json"


@dataclasses.dataclass(frozen=True)
class CheckpointFiles:
    """A checkpoint's folder. One from the Hub is filled as its files are asked for."""

    folder: Path
    repository: str | None = None
    _fetched: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    @classmethod
    def find(cls, source: str | os.PathLike[str], revision: str | None) -> "CheckpointFiles":
        """Locates `source`, and fetches its configs alone."""
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise CheckpointError(f"the source must be a Hub id or a folder; got {source!r}")
        folder = Path(source).expanduser()
        if os.path.isdir(folder):
            if revision is not None:
                raise CheckpointError(f"revision applies to a Hub id, and {folder} is a folder")
            return cls(folder)
        if os.path.exists(folder):
            raise CheckpointError(f"{folder} is a file; give the checkpoint's folder")
        if not isinstance(source, str) or source[0] in "./~" or source.count("/") > 1:
            raise CheckpointError(f"there is no folder {folder}")
        return cls(_download(source, revision, [*CONFIGS, MANIFEST]), source)

    @property
    def commit(self) -> str | None:
        """The Hub commit that every file comes from, which is also the folder's name."""
        return None if self.repository is None else self.folder.name

    def fetch(self, patterns: Sequence[str]) -> None:
        """Downloads the matching files, if the checkpoint is on the Hub."""
        if self.repository is not None and not self._fetched.issuperset(patterns):
            _download(self.repository, self.commit, patterns)
            self._fetched.update(patterns)

    def read_text(self, name: str) -> str:
        """A text file in any Unicode encoding, with newlines as Python has them."""
        path = self.folder / name
        if not self.has(name):
            raise CheckpointError(f"{self.repository or self.folder} has no {name}")
        with reported_as(CheckpointError, f"cannot read {path}", OSError, ValueError):
            content = path.read_bytes()
            if content.startswith(b"version https://git-lfs"):
                raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull`")
            return decode_text(content)

    def settings(self, name: str) -> ConfigJson:
        return ConfigJson(self.read_json(name), f"{name}: ")

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file."""
        path = self.folder / name
        with reported_as(CheckpointError, f"cannot read {path}", ValueError, RecursionError):
            content = json.loads(self.read_text(name))
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} does not hold a JSON object")
        return content

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def index(self, stem: str) -> dict[str, str] | None:
        """The shard that holds each tensor; or None if one file holds all, which it downloads."""
        single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        self.fetch([single, index])
        if self.has(single):
            return None
        if not self.has(index):
            raise CheckpointError(
                f"{self.repository or self.folder} has neither {single} nor {index}; "
                "weights in pickle files (.bin, .pt) are never read"
            )
        table = self.read_json(index).get("weight_map")
        if not isinstance(table, dict) or not all(isinstance(v, str) for v in table.values()):
            raise CheckpointError(f"{self.folder / index} has no weight_map of file names")
        for name in set(table.values()):
            paths = PurePosixPath(name), PureWindowsPath(name)
            if any(path.anchor or ".." in path.parts for path in paths):
                raise CheckpointError(f"{index} points outside the checkpoint's folder: {name!r}")
        return table

    def shards(self, stem: str, is_wanted: Callable[[str], bool]) -> list[Path]:
        """The safetensors files that hold any wanted tensor, downloaded if need be."""
        if (table := self.index(stem)) is None:
            return [self.folder / f"{stem}.safetensors"]
        names = sorted({name for tensor, name in table.items() if is_wanted(tensor)})
        self.fetch([glob.escape(name) for name in names])
        for name in names:
            if not self.has(name):
                raise CheckpointError(f"the shard {name!r} is missing from {self.folder}")
        return [self.folder / name for name in names]


def decode_text(content: bytes) -> str:
    """Decodes any Unicode encoding, drops a BOM, and gives newlines as Python has them."""
    return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))


class _PatientBar(tqdm):
    """Shows nothing for files that are cached or small."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2, "leave": False})


def _download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=list(patterns), tqdm_class=_PatientBar
        )
    except hub_errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repository} is gated: accept its terms on the Hub, then run `hf auth login`"
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repository} has no revision {revision!r}") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise CheckpointError(
            f"{repository!r} is neither a folder nor a model on the Hub that you can read"
        ) from error
    except Exception as error:  # The client passes on its HTTP library's errors, too.
        raise CheckpointError(
            f"{repository!r} is not a folder, and downloading it failed: {brief(error)}"
        ) from error
    return Path(folder)
