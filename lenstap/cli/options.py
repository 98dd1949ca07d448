"""The options that commands share.

@click.command()
@click.argument("file", type=options.INPUT)
@options.model()
@options.output
def command(file: Path, model: ModelChoice, out: Output) -> None:
    contexts = read_contexts(file)
    out.check()
    network, tokenizer = model.load()
    out.finish(study(network, contexts, tokenizer=tokenizer, progress=out.progress))
"""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Any

import click

from lenstap.cli.output import Output
from lenstap.cli.ranks import is_first_rank, join_ranks
from lenstap.core.errors import InputError
from lenstap.core.units import DTYPES
from lenstap.readers.contexts import FORMATS
from lenstap.report.folder import FIGURE_FORMATS

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

DEFAULT_MODEL = "EleutherAI/pythia-160m"
# Beyond any count or size that is meant.
_LARGEST = 10**15


class _UserPath(click.Path):
    """With ~ expanded, which a shell does not do in --out=~/results."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111


#: A file or folder. Whatever opens it says what is wrong with it, in one message.
INPUT = _UserPath(path_type=Path, readable=False)

bos = click.option(
    "--bos/--no-bos",
    default=None,
    help="Start each text with a BOS token, or not.  [default: as the tokenizer does]",
)
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    metavar="N",
    default=0,
    show_default=True,
    help="Seed of every random choice.",
)
skip_bad_rows = click.option(
    "--skip-bad-rows", is_flag=True, help="Warn about rows that cannot be used, and go on."
)
figure_format = click.option(
    "--figure-format",
    type=click.Choice(FIGURE_FORMATS, case_sensitive=False),
    help="Format of the figure files.  [default: png]",
)
contexts_format = click.option(
    "--format", type=click.Choice(FORMATS), help="Layout of FILE.  [default: detected]"
)
column = click.option(
    "--column", default="text", show_default=True, help="The field with the text."
)
concatenate = click.option(
    "--concatenate", is_flag=True, help="Run the texts together, and cut them at --length."
)
states = click.option(
    "--state", "states", type=int, metavar="N", multiple=True, help="Only this state. Repeatable."
)
fast = click.option(
    "--fast/--no-fast",
    default=True,
    help="--no-fast runs an ordinary hooked forward for each patch.",
)
#: They change how a result is computed, and not the result.
HOW = ("memory_mb", "fast")


def count(flag: str, help: str, default: int | None = None, *, least: int = 1) -> Decorator:
    """An option that takes a whole number."""
    how: dict[str, Any] = {"default": default, "show_default": default is not None}
    return click.option(flag, type=click.IntRange(least), metavar="N", help=help, **how)


def choice(flag: str, choices: tuple[str, ...], help: str) -> Decorator:
    """An option whose first choice is its default."""
    kind = click.Choice(choices)
    return click.option(flag, type=kind, default=choices[0], show_default=True, help=help)


def number(flag: str, kind: Any, default: float, help: str) -> Decorator:
    """An option that takes a number in a range, and shows its default."""
    return click.option(flag, type=kind, default=default, show_default=True, help=help)


threshold = number(
    "--threshold", click.FloatRange(-1, 1), 0.1, "Identity below this marks a token's half-life."
)
memory_mb = count(
    "--memory-mb", "Memory to stay within, beside the model.  [default: the study's own]"
)
max_tokens = count("--max-tokens", "Read only the first N tokens.")


def length(default: object) -> Decorator:
    return count("--length", f"Most tokens in a row.  [default: {default}]")


def batch_tokens(default: int) -> Decorator:
    return count("--batch-tokens", "Most tokens in a forward call.", default)


def contrast(command: Command) -> Command:
    """Gives the command `contrast`: each sense's tokens, or None."""

    @click.option(
        "--contrast",
        metavar="SENSE=TOKEN",
        multiple=True,
        help="A token that the sense makes likely, with its leading space. Repeat it for every "
        "sense.  [default: from the answers, or the text after the word]",
    )
    @wraps(command)
    def run(*, contrast: tuple[str, ...], **given: Any) -> Any:
        tokens: dict[str, list[str]] = {}
        for flag in contrast:
            sense, _, token = flag.partition("=")
            if not token:
                raise InputError(f"--contrast takes SENSE=TOKEN, as in 'metal= pipe'; got {flag!r}")
            tokens.setdefault(sense.strip(), []).append(token)
        return command(contrast=tokens or None, **given)

    return run


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    pairs: dict[str, str] = {}
    # A comma parts two pairs only before a name and its "=", so a value may hold one.
    for part in (part for text in given for part in re.split(r",(?=[^,=]+=)", text)):
        name, _equals, value = map(str.strip, part.partition("="))
        if not name or not value or pairs.setdefault(name, value) != value:
            raise click.BadParameter(f"expected NAME=VALUE, with each name once; got {part!r}")
    return pairs or None


def columns(command: Command) -> Command:
    """Gives the command `columns`, which holds --rows too."""

    @click.option(
        "--columns",
        metavar="OURS=THEIRS,...",
        multiple=True,
        callback=_pairs,
        help="The file's own names for columns, as in text=statement or right=target.str.",
    )
    @click.option("--rows", metavar="KEY", help="The list to read, in a file that holds several.")
    @wraps(command)
    def run(*, columns: dict[str, str] | None, rows: str | None, **given: Any) -> Any:
        return command(columns={**(columns or {}), "rows": rows} if rows else columns, **given)

    return run


where = click.option(
    "--where",
    metavar="COLUMN=VALUE,...",
    multiple=True,
    callback=_pairs,
    help="Take only the rows with these values, as in split=test.",
)


@dataclass(frozen=True)
class ModelChoice:
    """A model that has been named, and not yet loaded."""

    name: str
    device: str | None
    dtype: str
    revision: str | None
    trust_remote_code: bool
    tensor_parallel: int = 1

    def load(self, *, ranks: bool = False) -> tuple[Any, Any]:
        """The model and its tokenizer. A command that splits its work passes `ranks`."""
        from lenstap.instrument.text.loading import load_tokenizer, tokenizer_for

        network, trust = self.load_weights(ranks=ranks), self.trust_remote_code
        try:
            tokenizer = load_tokenizer(self.name, revision=self.revision, trust_remote_code=trust)
        except InputError:  # Branches that hold a training step often have the weights alone.
            tokenizer = tokenizer_for(network, trust_remote_code=trust)
        return network, tokenizer

    def require_found(self) -> None:
        """Read only its config, so that a misspelt name does not wait for the models before it."""
        from lenstap.instrument.model.loading import load_config

        load_config(self.name, revision=self.revision, trust_remote_code=self.trust_remote_code)

    def load_weights(self, *, ranks: bool = False) -> Any:
        from lenstap.instrument.model.loading import load_model

        _show_only_downloads()
        split = self.tensor_parallel > 1
        return load_model(
            self.name,
            device=join_ranks(self.device, tensors=split) if ranks or split else self.device,
            dtype=self.dtype,
            revision=self.revision,
            trust_remote_code=self.trust_remote_code,
            tensor_parallel=self.tensor_parallel,
        )


def model(
    *, default: str = DEFAULT_MODEL, multiple: bool = False, argument: bool = False
) -> Decorator:
    """Gives the command `model`, a ModelChoice; with `multiple`, a tuple of them as `models`."""
    name = click.option(
        "--model",
        metavar="NAME",
        type=os.path.expanduser,
        default=(default,) if multiple else default,
        multiple=multiple,
        show_default=True,
        help="Hub name or folder." + (" Repeat it to compare models." if multiple else ""),
    )
    flags = (
        click.argument("model", type=os.path.expanduser) if argument else name,
        click.option(
            "--device",
            help="cpu, cuda, cuda:1, or auto to spread it out.  [default: a GPU if there is one]",
        ),
        choice("--dtype", DTYPES, "Precision of the weights."),
        click.option("--revision", help="Branch, tag or commit of a hub model."),
        click.option("--trust-remote-code", is_flag=True, help="Run code stored with the model."),
        count("--tensor-parallel", "Split the model over so many of torchrun's ranks.", 1),
    )

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(*, model: Any, **given: Any) -> Any:
            how = {field.name: given.pop(field.name) for field in fields(ModelChoice)[1:]}
            if multiple:
                return command(models=tuple(ModelChoice(name, **how) for name in model), **given)
            return command(model=ModelChoice(model, **how), **given)

        return with_all(flags, run)

    return decorate


def output(command: Command) -> Command:
    """Gives the command `out`, an Output."""
    flags = (
        click.option(
            "--out",
            type=INPUT,
            metavar="DIR",
            help="Folder for the results.  [default: out/COMMAND]",
        ),
        click.option("--overwrite", is_flag=True, help="Replace lenstap's own files in --out."),
        figure_format,
    )

    @wraps(command)
    def run(*, out: Path | None, overwrite: bool, figure_format: str | None, **given: Any) -> Any:
        context = click.get_current_context()
        _require_sane_numbers(context)
        return command(out=Output(context, out, overwrite, figure_format), **given)

    return with_all(flags, run)


def _require_sane_numbers(context: click.Context) -> None:
    """click's ranges let NaN through, and open ones any size."""
    for parameter in context.command.params:
        given = context.params.get(str(parameter.name))
        for value in given if isinstance(given, tuple | list) else [given]:
            if isinstance(value, int | float) and not abs(value) <= _LARGEST:
                cause = "not a number" if value != value else f"over the limit of {_LARGEST:.0e}"
                raise click.BadParameter(f"{value!s:.30} is {cause}.", context, parameter)


def with_all(flags: tuple[Decorator, ...], command: Command) -> Command:
    """Give the command these options, in this order."""
    for flag in reversed(flags):
        command = flag(command)
    return command


def _show_only_downloads() -> None:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils import logging

    wanted = is_first_rank() and sys.stderr.isatty() and not are_progress_bars_disabled()
    logging.disable_progress_bar()
    if wanted:
        enable_progress_bars()
