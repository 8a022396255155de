"""What `generate` returns."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One prompt's continuation.

    Attributes:
        text: the new text, without the stop token or string; None if there is no tokenizer.
        token_ids: the new tokens, with the one that stopped it.
        logprobs: each new token's log-probability, before temperature, top-k and top-p.
        finish_reason: "stop" or "length".
    """

    text: str | None
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str
