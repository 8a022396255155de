"""Turns tokens into text as they arrive, and watches it for stop strings."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Sequence

from moejax_checkpoints.tokenizer import Tokenizer

_CONTEXT = 4  # Prompt tokens decoded with the first new ones; some tokenizers drop a leading space.
_INCOMPLETE = "\ufffd"  # What the first bytes of a character decode to.


def without_special_tokens(tokenizer: Tokenizer, texts: Iterable[str | None]) -> list[str]:
    """Completions' texts as lm-eval grades them. A special token's name may hold a number."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    pattern = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
    return [pattern.sub("", text or "") for text in texts]


class TextStream:
    """One completion's text. `on_text` gets each piece once no stop string can take it back."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str],
        on_text: Callable[[str], object] | None = None,
    ) -> None:
        self.text = ""
        self._tokenizer, self._stop, self._on_text = tokenizer, stop, on_text
        self._context, self._pending = list(prompt[-_CONTEXT:]), list[int]()
        self._sent = 0

    def add(self, token: int) -> bool:
        """Takes a token. Returns whether it completes a stop string, which is then cut off."""
        self._pending.append(token)
        if not self._stop and not self._on_text:
            return False  # Nobody is watching, so all is decoded at once in the end.
        piece = self._pending_text()
        text = self.text + piece.rstrip(_INCOMPLETE)
        found = [text.find(s, max(0, len(self.text) - len(s))) for s in self._stop]
        if any(at >= 0 for at in found):
            self.text, self._pending = text[: min(at for at in found if at >= 0)], []
            return True
        if piece and not piece.endswith(_INCOMPLETE):
            self.text, self._context, self._pending = text, self._pending, []
            self._send(len(text) - self._start_of_stop())
        return False

    def close(self) -> None:
        """Ends the text, and sends what was held back."""
        if self._pending:
            self.text += self._pending_text()
            self._pending = []
        self._send(len(self.text))

    def _pending_text(self) -> str:
        before, after = (
            self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (self._context, self._context + self._pending)
        )
        # They differ early if the prompt ends inside a character.
        same = itertools.takewhile(bool, map(operator.eq, before, after))
        return after[sum(same) :]

    def _start_of_stop(self) -> int:
        """How many of the last characters could be the beginning of a stop string."""
        lengths = (n for s in self._stop for n in range(1, len(s)) if self.text.endswith(s[:n]))
        return max(lengths, default=0)

    def _send(self, end: int) -> None:
        if self._on_text and end > self._sent:
            piece, self._sent = self.text[self._sent : end], end
            self._on_text(piece)
