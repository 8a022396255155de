"""The `moejax` command. See docs/cli.md."""

import sys

import typer

from moejax.cli import bench, check, compare, convert, evaluate, generate, info, tune
from moejax.engine.runner import compile_cache
from moejax.utils.display import printable
from moejax_kernels.errors import MoejaxError

app = typer.Typer(
    help="Run and study Mixture-of-Experts language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate.generate)
app.command("eval")(evaluate.evaluate)
app.command()(compare.compare)
app.command()(info.info)
app.command()(convert.convert)
app.command()(tune.tune)
app.command()(check.check)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        with compile_cache.enabled():
            app(prog_name="moejax")
    except MoejaxError as error:
        sys.exit(f"moejax: {printable(str(error))}")
