"""Loads a checkpoint's tokenizer and chat template, through transformers."""

import logging
from typing import Any

from moejax_checkpoints.errors import CheckpointError, brief
from moejax_checkpoints.files import Files

Tokenizer = Any  # One of transformers' tokenizers.

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
_OTHERS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
)


def load_tokenizer(files: Files, trust_remote_code: bool) -> Tokenizer | None:
    """The tokenizer, or None if the checkpoint has no vocabulary file."""
    files.fetch([*_VOCABULARIES, *_OTHERS, *(["*.py"] if trust_remote_code else [])])
    if not any(map(files.has, _VOCABULARIES)):
        return None
    logging.getLogger("transformers").addFilter(_not_about_pytorch)
    from transformers import AutoTokenizer  # Here, since importing it takes seconds.

    try:
        return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise CheckpointError(
            f"cannot load the tokenizer in {files.folder}: {brief(error)}"
        ) from error


def _not_about_pytorch(record: logging.LogRecord) -> bool:
    """Drops transformers' warning that its models need PyTorch, which reads like a fault."""
    return "PyTorch was not found" not in record.getMessage()
