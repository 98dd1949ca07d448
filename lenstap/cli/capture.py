"""`lenstap capture FILE`."""

import glob
import re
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

# A wider range stays a range, in the request and in the run.
_SPELLED_OUT = 4096


def _numbers(_: click.Context, option: click.Parameter, text: str | None) -> list[Any] | None:
    if text is None:
        return None
    numbers, wide, spans = set[int](), [], set[str]()
    for part in text.split(","):
        if option.name == "positions" and part.strip().isidentifier():
            spans.add(part.strip())
            continue
        match = re.fullmatch(r"(-?\d{1,7})|(\d{1,7})-(\d{1,7})", part.strip())
        if match is None or (match[2] and int(match[2]) > int(match[3])):
            raise click.BadParameter(f"expected numbers or ranges, such as 0,4-6; got {text!r}")
        first, last = int(match[1] or match[2]), int(match[1] or match[3])
        if last - first >= _SPELLED_OUT and option.name == "positions":
            wide.append({"start": first, "stop": last + 1})
        elif last - first >= _SPELLED_OUT and option.name == "states":
            raise click.BadParameter(f"no model has states {part}")
        else:
            numbers.update(range(first, last + 1))
    return [*sorted(numbers), *wide, *sorted(spans)]


def _names(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else sorted({name.strip() for name in text.split(",")})


def _list(flag: str, help: str) -> options.Decorator:
    return click.option(flag, metavar="LIST", callback=_numbers, help=f"{help}  [default: all]")


@click.command("capture")
@click.argument("file", type=options.INPUT)
@options.model()
@options.column
@options.columns
@options.length("1024, or the model's limit")
@options.concatenate
@options.batch_tokens(1024)
@options.max_tokens
@_list("--states", "States to keep, such as 0,4-6,-1.")
@click.option(
    "--sites",
    metavar="LIST",
    callback=_names,
    help="Sites to keep in place of the states, or beside --states: mlp_out,blocks.3.neurons.",
)
@_list("--token-ids", "Tokens to keep.")
@_list("--positions", "Positions to keep: 0-3, -1 for a row's last, or a span such as assistant.")
@options.choice(
    "--keep",
    ("tokens", "last", "mean"),
    "Every token, or one row for each text: its last token or its mean.",
)
@click.option(
    "--tags/--no-tags", default=True, show_default=True, help="Keep the other columns of FILE."
)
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
    columns: dict[str, str] | None,
    tags: bool,
    states: list[int] | None,
    sites: list[str] | None,
    store_dtype: str | None,
    unembedding: bool,
    skip_bad_rows: bool,
    out: Output,
    **choices: Any,
) -> None:
    """Store the states of a corpus in --out, as HDF5.

    FILE is text with one passage a line, JSON Lines or a table. Repeat the command to go on after
    an interruption; --overwrite starts again. Under torchrun, the ranks share the work.
    """
    corpus = read_corpus(file, column, columns=columns, tags=tags, skip_bad_rows=skip_bad_rows)
    holds_run = _check_folder(out)
    network, tokenizer = model.load(ranks=True)

    from lenstap.studies.capture import CorpusCapture, Kept
    from lenstap.studies.capture_plan import Wishes

    wishes, kept = Wishes(**choices), Kept(states, sites, store_dtype, unembedding)
    afresh = out.overwrite and holds_run
    capture = CorpusCapture(network, tokenizer, corpus, out.path, wishes, kept, afresh=afresh)
    if afresh:  # Only now, since a mistyped option must not cost the run that is there.
        if is_first_rank():
            _discard(out.path)
        wait_for_ranks()
    out.work_folder()
    out.finish(capture.run(out.progress))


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


def _discard(folder: Path) -> None:
    """Delete the run, and its report, which would stop the new run from resuming."""
    from lenstap.instrument.store.folder import discard_shards

    discard_shards(folder)
    if (manifest := read_manifest(folder)) is not None:
        for name in (*files_of(manifest), MANIFEST):
            (folder / name).unlink(missing_ok=True)
