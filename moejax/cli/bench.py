"""`moejax bench`."""

import dataclasses
from typing import Annotated

import typer
from typer import Argument, Option

from moejax.bench import attention as attention_bench
from moejax.bench import delta_net as delta_net_bench
from moejax.bench import dsa as dsa_bench
from moejax.bench import linear as linear_bench
from moejax.bench import mla as mla_bench
from moejax.bench import model as model_bench
from moejax.bench import moe as moe_bench
from moejax.bench import msa as msa_bench
from moejax.bench import startup as startup_bench
from moejax.bench.workloads import FORMATS
from moejax.cli import flags
from moejax.cli.output import write_rows
from moejax.loading.options import LoadOptions
from moejax_kernels.errors import ArgumentError
from moejax_kernels.quantization.rounding import QUANTIZE_FORMATS
from moejax_models import presets

app = typer.Typer(help="Time kernels and models.", no_args_is_help=True, rich_markup_mode=None)

Format = Annotated[str, Option(help=f"The weights: bfloat16, {', '.join(QUANTIZE_FORMATS)}.")]
KernelBackend = Annotated[str, Option(help="auto, mosaic, triton or xla.")]
KernelFormat = Annotated[str, Option(help=f"The weights: {', '.join(FORMATS)}.")]
Tokens = Annotated[list[int], Option(help="Tokens in a call; repeatable.")]


@app.command()
@flags.with_load_flags("activations", "fold_scales", "tuning")
def moe(
    options: LoadOptions,
    shape: Annotated[
        list[str], Option(help=f"A layer's shape; repeatable: {', '.join(moe_bench.SHAPES)}.")
    ] = list(moe_bench.SHAPES)[:4],
    tokens: Tokens = list(moe_bench.TOKENS),
    format: KernelFormat = "fp8-block",
    routing: Annotated[
        str, Option(help="uniform, or skewed: a tenth of the experts take half the tokens.")
    ] = "uniform",
    backend: KernelBackend = "auto",
    json: flags.Json = False,
) -> None:
    """Time the whole expert layer, from router logits to the weighted sum."""
    rows = moe_bench.run(shape, tokens, format, routing, backend, options)
    write_rows(rows, len(shape) * len(tokens), json)


@app.command()
@flags.with_load_flags("activations", "fold_scales", "tuning")
def linear(
    options: LoadOptions,
    outputs: Annotated[int, Option(help="The weight's rows.")] = 6144,
    inputs: Annotated[int, Option(help="The weight's columns.")] = 8192,
    tokens: Tokens = list(linear_bench.TOKENS),
    format: KernelFormat = "fp8-block",
    backend: KernelBackend = "auto",
    json: flags.Json = False,
) -> None:
    """Time a linear layer, beside XLA's in bfloat16."""
    rows = linear_bench.run((outputs, inputs), tokens, format, backend, options)
    write_rows(rows, len(tokens), json)


@app.command()
@flags.with_load_flags("kv_cache")
def attention(
    options: LoadOptions,
    shape: Annotated[
        list[str], Option(help=f"A layer's heads; repeatable: {', '.join(attention_bench.SHAPES)}.")
    ] = list(attention_bench.SHAPES)[:3],
    batch: Annotated[int | None, Option(help="Sequences.")] = None,
    new: Annotated[int | None, Option(help="New tokens in each sequence.")] = None,
    length: Annotated[int | None, Option(help="Tokens in each, the new ones included.")] = None,
    backend: KernelBackend = "auto",
    json: flags.Json = False,
) -> None:
    """Time dense attention, and latent attention with its up-projection."""
    cases = attention_bench.cases(shape, batch, new, length)
    write_rows(attention_bench.run(cases, options.kv_cache, backend), len(cases), json)


@app.command()
@flags.with_load_flags("kv_cache")
def msa(
    options: LoadOptions,
    phase: Annotated[str, Option(help="prefill, decode or both.")] = "both",
    length: Annotated[list[int], Option(help="Tokens of context; repeatable.")] = [],
    batch: Annotated[list[int], Option(help="Sequences in decode; repeatable.")] = list(
        msa_bench.BATCHES
    ),
    backend: KernelBackend = "auto",
    json: flags.Json = False,
) -> None:
    """Time MiniMax-M3's block selection and sparse attention."""
    cases = msa_bench.cases(phase, length, batch)
    write_rows(msa_bench.run(cases, options.kv_cache, backend), len(cases), json)


@app.command()
@flags.with_load_flags("kv_cache")
def dsa(
    options: LoadOptions,
    shape: Annotated[
        list[str], Option(help=f"A layer's heads; repeatable: {', '.join(dsa_bench.SHAPES)}.")
    ] = ["deepseek-v3.2"],
    phase: Annotated[str, Option(help="prefill, decode or both.")] = "both",
    length: Annotated[list[int], Option(help="Tokens of context; repeatable.")] = [],
    batch: Annotated[list[int], Option(help="Sequences in decode; repeatable.")] = [32],
    backend: KernelBackend = "auto",
    json: flags.Json = False,
) -> None:
    """Time token selection and sparse latent attention, beside dense latent attention."""
    cases = msa_bench.cases(phase, length, batch)
    rows = dsa_bench.run(shape, cases, options.kv_cache, backend)
    write_rows(rows, len(shape) * len(cases), json)


@app.command()
@flags.with_load_flags("kv_cache")
def mla(
    options: LoadOptions,
    heads: Annotated[list[int], Option(help="Query heads; repeatable.")] = [16, 128],
    batch: Annotated[list[int], Option(help="Sequences; repeatable.")] = [1, 64],
    length: Annotated[int, Option(help="Tokens of context.")] = 8192,
    backend: KernelBackend = "auto",
    json: flags.Json = False,
) -> None:
    """Time a decode step of latent attention."""
    rows = mla_bench.run(heads, batch, length, options.kv_cache, backend)
    write_rows(rows, len(heads) * len(batch), json)


@app.command()
def delta_net(
    batch: Annotated[list[int], Option(help="Sequences in decode; repeatable.")] = [1, 64],
    prompt_tokens: Annotated[list[int], Option(help="Tokens in prefill; repeatable.")] = [8192],
    backend: KernelBackend = "auto",
    json: flags.Json = False,
) -> None:
    """Time the convolution and the delta rule of one of Qwen3.5's recurrent layers."""
    rows = delta_net_bench.run(batch, prompt_tokens, backend)
    write_rows(rows, len(prompt_tokens) + len(batch), json)


@app.command()
@flags.with_load_flags("fold_scales", "backend", "tuning", "parallel")
def model(
    options: LoadOptions,
    preset: Annotated[str, Option(help="The model, with random weights.")] = "qwen3-30b-a3b",
    layers: Annotated[int | None, Option(help="Keep only this many layers.")] = None,
    first_layer: Annotated[int, Option(help="The first layer to keep.")] = 0,
    format: Format = "fp8-block",
    batch: Annotated[list[int], Option(help="Sequences in decode; repeatable.")] = [1, 64],
    context: Annotated[int, Option(help="Each sequence's prompt tokens in decode.")] = 1024,
    new_tokens: Annotated[int, Option(help="Decode steps to time.")] = 128,
    prompt_tokens: Annotated[int, Option(help="Tokens in prefill.")] = 8192,
    one_share: Annotated[
        bool,
        Option("--one-share", help="Run the mesh's first device alone, with no communication."),
    ] = False,
    record: Annotated[
        bool, Option("--record", help="Record the routes, and say how widely they spread.")
    ] = False,
    values: Annotated[list[str], Option(help="Record the points with this name; repeatable.")] = [],
    edit: Annotated[str | None, Option(help="Project a direction out of this point.")] = None,
    accumulate: Annotated[
        bool, Option("--accumulate", help="Also time summing the norms of all experts' outputs.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Give the time of each kernel in those steps.")
    ] = False,
    json: flags.Json = False,
) -> None:
    """Time a whole model's prefill and decode."""
    if profile and accumulate:
        raise ArgumentError("--profile covers prefill and decode, and not --accumulate")
    steps = model_bench.StepSizes(batch, context, prompt_tokens, new_tokens)
    config = presets.preset(preset, layers, first_layer)
    probes = model_bench.TimedProbes(record, values, edit, accumulate)
    lm = model_bench.build(preset, config, format, options, steps, one_share)
    if profile:
        write_rows(model_bench.profile(lm, steps, probes), None, json)
        return
    labels = {"preset": preset, "layers": len(config.layers), "format": format}
    if (parallel := options.kernels.parallel).devices > 1:
        labels |= {**dataclasses.asdict(parallel), "one_share": one_share}
    write_rows(model_bench.run(lm, labels, steps, probes), 1 + accumulate + len(batch), json)


@app.command()
@flags.with_load_flags("quantize", "layers", "backend")
def startup(
    options: LoadOptions,
    model: Annotated[
        str, Argument(help="A preset, which gets random weights; or a Hub id or a folder.")
    ] = "qwen3-30b-a3b",
    prompts: Annotated[int, Option(help="The prompts that are scored and traced.")] = 200,
    long_prompt: Annotated[int, Option(help="Tokens in the long prompt.")] = 3000,
    new_tokens: Annotated[int, Option(help="Tokens to generate.")] = 32,
    json: flags.Json = False,
) -> None:
    """Time nine ordinary first calls, with whatever the compilation cache holds."""
    rows = startup_bench.run(model, options, prompts, long_prompt, new_tokens)
    write_rows(rows, startup_bench.ROWS, json)
