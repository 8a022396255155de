import contextlib
import logging
import re

import jax

from moejax.engine.runner.flat_model import FlatDecoder
from moejax.engine.runner.inputs import prefill_inputs
from moejax.engine.runner.prefill import prefill
from moejax.engine.runner.program import only_traced
from moejax.probes.windows import SlotWindow, batch_probes, with_bans


@contextlib.contextmanager
def compilations():
    """Yields a list of the names of the programs that JAX compiles in the block."""
    names, logger = [], logging.getLogger("jax")

    class Handler(logging.Handler):
        def emit(self, record):
            names.extend(re.findall(r"^Compiling (?:jit\()?(\w+)", record.getMessage()))

    logger.addHandler(handler := Handler())
    try:
        with jax.log_compiles():
            yield names
    finally:
        logger.removeHandler(handler)


def prefill_traces(model, cache, spans, table, tokens):
    """The traces of the programs that prefill calls, in order. The arrays may be abstract."""
    ids, batch = prefill_inputs(spans, table, tokens)
    windows = [SlotWindow(None, 0, 0, 0)] * len(spans)
    probes, traces = with_bans(batch_probes(windows, len(ids)), model.config), []
    with only_traced(lambda program, name, traced: traces.append(traced)):
        prefill(FlatDecoder.of(model), cache, ids, batch, probes)
    return traces


def prefill_scratch(*args):
    """The most bytes that a program of prefill needs besides its inputs and the cache."""
    analyses = [trace.lower().compile().memory_analysis() for trace in prefill_traces(*args)]
    return max(
        one.temp_size_in_bytes + one.output_size_in_bytes - one.alias_size_in_bytes
        for one in analyses
    )


def prefilled_chunks(monkeypatch, lm):
    """Returns a list that gets the number of tokens in each chunk that the model prefills."""
    runner, counts = lm.loaded.engine.runner, []
    real = runner.prefill

    def counted(spans, table):
        counts.append(sum(len(span.tokens) for span in spans))
        return real(spans, table)

    monkeypatch.setattr(runner, "prefill", counted)
    return counts
