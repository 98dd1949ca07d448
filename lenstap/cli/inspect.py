"""`lenstap inspect RUN`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from lenstap.cli import options
from lenstap.cli.terminal import say, say_table

if TYPE_CHECKING:
    from lenstap.instrument.store.run import Run


@click.command("inspect")
@click.argument("path", metavar="RUN", type=options.INPUT)
@click.option(
    "--verify/--no-verify",
    default=True,
    show_default=True,
    help="Read all the data against its checksums.",
)
@click.option("--reindex", is_flag=True, help="Rebuild the index from the shards that are present.")
@click.option(
    "--pack",
    type=options.INPUT,
    metavar="FILE",
    help="Copy the run into one new .h5 file.",
)
@click.option("--skip-damaged", is_flag=True, help="Describe and pack the sound shards alone.")
def command(path: Path, verify: bool, reindex: bool, pack: Path | None, skip_damaged: bool) -> None:
    """Describe and verify a run's folder or a packed run. Damage makes it exit with 1."""
    from lenstap.instrument.store.format import DamagedRunError
    from lenstap.instrument.store.run import load

    if reindex:
        load(path).reindex()
        say("Rebuilt the index.")
    run = load(path, skip_damaged=skip_damaged)
    if verify and not skip_damaged and (damage := run.verify(progress=True)):
        listed = "".join(f"\n  {cause}" for cause in damage.values())
        raise DamagedRunError(
            f"{path} has damaged files:{listed}\nPass --skip-damaged to use the rest. To accept "
            "the loss, move them out of the folder and pass --reindex."
        )
    _describe(run)
    if verify or skip_damaged:
        say(f"Every checksum {'of the rest ' if skip_damaged else ''}is right.")
    if not skip_damaged and (warning := run.h5py_warning):
        say(warning)
    if pack is not None:
        say(f"Packed into {run.pack(pack)}")


def _describe(run: "Run") -> None:
    steps, states = run.steps, run.describe()
    say(f"{run.model}: {run.n_layers} blocks, width {run.d_model}", bold=True)
    if steps.empty:
        say("No step has been stored.")
        return
    say(
        f"{len(run):,} tokens in steps {steps['step'].min()} to {steps['step'].max()}. "
        f"Forward calls: {len(steps):,} ({steps['training'].sum():,} in training). "
        f"Ranks: {steps['rank'].nunique()}. States: {states['bytes'].sum() / 1e6:,.1f} MB.\n"
    )
    say_table(states, rows=len(states))
    say()
    for name, value in run.recipe.items():
        if value is not None:
            say(f"{name}: {value!s:.200}")
