"""`lenstap capture FILE`."""

import glob
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.cli.ranks import is_first_rank, wait_for_ranks
from lenstap.core.errors import InputError
from lenstap.readers.corpus import read_corpus
from lenstap.report.folder import MANIFEST, files_of, read_manifest

_COUNT = click.IntRange(1)


def _numbers(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(-?\d{1,7})|(\d{1,7})-(\d{1,7})", part.strip())
        if match is None or (match[2] and int(match[2]) > int(match[3])):
            raise click.BadParameter(f"expected numbers or ranges, such as 0,4-6; got {text!r}")
        numbers += [int(match[1])] if match[1] else range(int(match[2]), int(match[3]) + 1)
    return sorted(set(numbers))


def _list(flag: str, help: str) -> Callable[[options.Command], options.Command]:
    return click.option(flag, metavar="LIST", callback=_numbers, help=f"{help}  [default: all]")


@click.command("capture")
@click.argument("file", type=options.INPUT)
@options.model()
@click.option("--column", default="text", show_default=True, help="The field that holds the text.")
@click.option(
    "--length",
    type=_COUNT,
    metavar="N",
    help="Most tokens in a row.  [default: 1024, or the model's limit]",
)
@click.option("--concatenate", is_flag=True, help="Fill every row, running the texts together.")
@click.option(
    "--batch-tokens",
    type=_COUNT,
    metavar="N",
    default=1024,
    show_default=True,
    help="Most tokens in a forward call.",
)
@click.option("--max-tokens", type=_COUNT, metavar="N", help="Take only the start of FILE.")
@_list("--states", "States to keep, such as 0,4-6,-1.")
@_list("--token-ids", "Tokens to keep.")
@_list("--positions", "Positions to keep.")
@click.option(
    "--store-dtype",
    type=click.Choice(("float32", "bfloat16", "float16")),
    help="Precision on disk.  [default: the model's]",
)
@click.option("--unembedding", is_flag=True, help="Keep it too, for probes that read logits.")
@options.bos
@options.skip_bad_rows
@options.output
def command(
    file: Path,
    model: ModelChoice,
    column: str,
    store_dtype: str | None,
    skip_bad_rows: bool,
    out: Output,
    **choices: Any,
) -> None:
    """Store the states of a corpus in --out, as HDF5.

    FILE is text with one passage a line, JSON Lines or Parquet. Repeat the command to go on after
    an interruption; --overwrite starts again. Under torchrun, the ranks share the work.
    """
    corpus = read_corpus(file, column, skip_bad_rows=skip_bad_rows)
    holds_run = _check_folder(out)
    network, tokenizer = model.load(ranks=True)

    from lenstap.studies.capture import capture_corpus

    if out.overwrite and holds_run and is_first_rank():
        _require_usable(network, tokenizer, choices)
        _start_again(out.path)
    wait_for_ranks()
    out.work_folder()
    out.finish(
        capture_corpus(
            network,
            corpus,
            out.path,
            tokenizer=tokenizer,
            dtype=store_dtype,
            progress=out.progress,
            **choices,
        )
    )


def _check_folder(out: Output) -> bool:
    """Whether it holds a run. Only a corpus's run, which can be made again, is ever replaced."""
    from lenstap.instrument.store.format import RUN_FILES
    from lenstap.instrument.store.shards import check_destination, list_folder, spans_of

    found = check_destination(out.path)
    names = [] if found is None else list_folder(out.path)
    if found is not None and spans_of(names) and not {"corpus", "tokenizer"} <= found.recipe.keys():
        raise InputError(
            f"{out.path} holds a run of {found.model} that lt.Capture stored, which this command "
            "never replaces; choose another --out"
        )
    # The user's files beside a run are no obstacle. The run knows its corpus by the texts, so a
    # large file may be copied or touched meanwhile.
    beside = (glob.escape(name) for name in names if not name.startswith("shard-"))
    out.check(own=(*RUN_FILES, *beside), ignore=("file",))
    return found is not None


def _require_usable(network: Any, tokenizer: Any, choices: dict[str, Any]) -> None:
    """A mistyped option must not cost the run that it was to replace."""
    from lenstap.instrument.model.anatomy import Anatomy
    from lenstap.instrument.observer import Observer
    from lenstap.instrument.text.stream import row_length, token_batches
    from lenstap.instrument.watch.watch import watch

    length = row_length(Anatomy.of(network), choices["length"])
    token_batches((), tokenizer, length=length, bos=choices["bos"])
    watch(network, Observer(), **{k: choices[k] for k in ("states", "token_ids", "positions")})


def _start_again(folder: Path) -> None:
    """The report goes too, or it would bar the way to resuming the new run."""
    from lenstap.instrument.store.folder import discard_shards

    discard_shards(folder)
    if (manifest := read_manifest(folder)) is not None:
        for name in (*files_of(manifest), MANIFEST):
            (folder / name).unlink(missing_ok=True)
