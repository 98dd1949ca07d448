"""`lenstap report`."""

from pathlib import Path

import click

from lenstap.cli import options
from lenstap.cli.output import show_report


@click.command("report")
@click.argument("folder", metavar="DIR", type=options.INPUT)
@options.figure_format
def command(folder: Path, figure_format: str | None) -> None:
    """Redraw the figures and report.html in DIR from its CSVs and manifest.json.

    No model is loaded, and the figures keep their format unless another is given.
    """
    show_report(folder, figure_format)
