"""moejax as a model of lm-evaluation-harness. It needs the eval extra. See docs/evals.md.

Importing this registers the model as "moejax", and `python -m moejax.harness` is lm-eval's own
command with that done.
"""

from collections.abc import Sequence
from typing import Any

from moejax.engine import scoring
from moejax.engine.request import Settings
from moejax.language_model import LanguageModel, encode_to_fit, engine_of, make_request, origin_of
from moejax.loading import load
from moejax.text import without_special_tokens
from moejax_kernels.errors import ArgumentError, MoejaxError

try:
    from lm_eval import utils
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ImportError as error:
    raise MoejaxError(f"moejax.harness needs lm-eval, from the eval extra: {error}") from error

__all__ = ["HarnessModel"]

_SAMPLING = ("temperature", "top_k", "top_p", "seed")


@register_model("moejax")
class HarnessModel(TemplateLM):
    """Answers lm-eval's three kinds of request. A prompt that is too long is refused, never cut.

    Args:
        pretrained: a `LanguageModel`, or a source for `moejax.load` with its `options`.
        batch_size, max_batch_size, device: ignored, as `max_batch` and JAX decide these.
    """

    def __init__(
        self, pretrained: LanguageModel | str, *, batch_size: Any = None,
        max_batch_size: Any = None, device: Any = None, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        if isinstance(pretrained, LanguageModel) and options:
            raise ArgumentError(f"the model is loaded, so it cannot take {', '.join(options)}")
        lm = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **options)
        if lm.tokenizer is None:
            raise ArgumentError("lm-eval needs a tokenizer, and this model has none")
        self._lm, self._engine, self.tokenizer = lm, engine_of(lm), lm.tokenizer

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return origin_of(self._lm)["source"].replace("/", "__")

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template may have written the first one already.
            bos = self.tokenizer.bos_token
            add_special_tokens = not (bos and string.startswith(bos))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        windows, owners = [], []
        for number, request in enumerate(requests):
            ids, size = self.tok_encode(*request.args), self._engine.limits.max_context - 1
            for window in utils.get_rolling_token_windows(ids, self.prefix_token_id, size, 1):
                windows.append((None, *utils.make_disjoint_window(window)))
                owners.append(number)
        sums = [0.0] * len(requests)
        for number, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            sums[number] += logprob
        return sums

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        made = []
        for index, (context, given) in enumerate(request.args for request in requests):
            settings = _settings(given)
            name, room = f"request {index}", settings.max_new_tokens
            ids = encode_to_fit(self._lm, self.tok_encode(context), name, room)
            made.append(make_request(self._lm, ids, settings, index, 0))
        self._engine.generate(made)
        return without_special_tokens(self.tokenizer, (done.completion().text for done in made))

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        contexts, continuations = [], []
        for index, (_, context, continuation) in enumerate(requests):
            encode_to_fit(self._lm, context + continuation, f"request {index}", 0)
            if not continuation:
                raise ArgumentError(f"request {index} has no tokens to score")
            contexts.append(context or [self.prefix_token_id])
            continuations.append(continuation)
        sums, greedy = scoring.score(self._engine, contexts, continuations)
        return list(zip(sums.tolist(), greedy.tolist(), strict=True))


def _settings(given: dict[str, Any]) -> Settings:
    """A task's generation arguments as ours."""
    rest = dict(normalize_gen_kwargs(given, 256))
    stop, budget = tuple(filter(None, rest.pop("until"))), rest.pop("max_gen_toks")
    sampling = {key: rest.pop(key) for key in _SAMPLING if key in rest}
    if rest.pop("do_sample"):
        sampling.setdefault("temperature", 1.0)
    if rest:
        raise ArgumentError(f"moejax has no generation argument {', '.join(rest)}")
    if (sampling.get("top_k") or 0) < 1:  # Tasks write "all" as 0 or -1.
        sampling.pop("top_k", None)
    return Settings(max_new_tokens=budget, stop=stop, **sampling)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
