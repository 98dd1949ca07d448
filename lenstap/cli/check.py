"""lenstap check"""

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output


@click.command("check")
@options.model(argument=True)
@options.seed
@options.output
def command(model: ModelChoice, seed: int, out: Output) -> None:
    """Say what lenstap can do on MODEL, a hub name or folder.

    Exits with 1 if the model cannot be both captured and patched.
    """
    out.check()
    from lenstap.studies.check.study import check

    result = check(model.load_weights(), seed=seed, progress=out.progress)
    out.finish(result)
    if not result.can_patch:
        raise click.exceptions.Exit(1)
