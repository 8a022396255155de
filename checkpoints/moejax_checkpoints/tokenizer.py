"""Loads a checkpoint's tokenizer and chat template, through transformers."""

import codecs
import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moejax_checkpoints import vocabularies
from moejax_checkpoints.errors import CheckpointError, brief
from moejax_checkpoints.files import Files

Tokenizer = Any  # One of transformers' tokenizers.

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_OTHERS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)


def load_tokenizer(files: Files, trust_remote_code: bool, kimi: bool = False) -> Tokenizer | None:
    """The tokenizer, or None if the checkpoint has no vocabulary file.

    `kimi` says that a tiktoken.model splits text as Kimi's does, which the file does not record.
    """
    patterns = [*_VOCABULARIES, *_OTHERS, *(["*.py"] if trust_remote_code else [])]
    files.fetch(patterns)
    if not any(map(files.has, _VOCABULARIES)):
        return None
    logging.getLogger("transformers").addFilter(_not_about_pytorch)
    # Here, since importing it takes seconds.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        if files.has("tekken.json"):
            return PreTrainedTokenizerFast(**vocabularies.tekken(files))
        if kimi and files.has("tiktoken.model") and not trust_remote_code:
            return PreTrainedTokenizerFast(**vocabularies.kimi(files))
        with _without_byte_order_marks(files.folder, patterns) as folder:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise CheckpointError(
            f"cannot load the tokenizer in {files.folder}: {brief(error)}"
        ) from error


@contextlib.contextmanager
def _without_byte_order_marks(folder: Path, patterns: list[str]) -> Iterator[Path]:
    """The folder, or a UTF-8 copy of its small files if one has a mark that trips transformers."""
    contents = {
        path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)
    }
    if not any(content.startswith(_MARKS) for content in contents.values()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, content in contents.items():
            marked = content.startswith(_MARKS)
            Path(copy, name).write_bytes(
                content.decode(json.detect_encoding(content)).encode() if marked else content
            )
        yield Path(copy)


def _not_about_pytorch(record: logging.LogRecord) -> bool:
    """Drops transformers' warning that its models need PyTorch, which reads like a fault."""
    return "PyTorch was not found" not in record.getMessage()
