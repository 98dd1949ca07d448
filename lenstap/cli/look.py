"""lenstap look"""

from pathlib import Path
from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.core.errors import InputError, first_line


@click.command("look")
@click.argument("text")
@click.option("--answer", metavar="TOKEN", help="Attribute this token.  [default: the top one]")
@click.option("--against", metavar="TOKEN", help="Against this one.  [default: its best rival]")
@click.option("--chat", is_flag=True, help="TEXT is a user's turn, in the model's chat template.")
@click.option("--system", metavar="TEXT", help="The chat's system turn.")
@click.option("--image", type=options.INPUT, metavar="FILE", help="A picture in the user's turn.")
@options.count("--max-new-tokens", "First continue the text greedily.", 0, least=0)
@click.option(
    "--read", type=int, metavar="N", help="The position to attribute.  [default: TEXT's last]"
)
@click.option("--lens", type=options.INPUT, metavar="FILE", help="A saved JacobianLens.")
@click.option(
    "--directions",
    type=options.INPUT,
    metavar="DIR",
    help="Saved directions to project on.",
)
@options.model()
@options.bos
@options.output
def command(
    text: str,
    answer: str | None,
    against: str | None,
    chat: bool,
    system: str | None,
    image: Path | None,
    lens: Path | None,
    directions: Path | None,
    model: ModelChoice,
    out: Output,
    **settings: Any,
) -> None:
    """Follow each token of TEXT through a model: the lens, attention and direct attribution.

    Open report.html in --out to explore them. Answers need their leading space, as in ' Paris'.
    """
    if not text and not image:
        raise InputError("TEXT is empty")
    if against is not None and answer is None:
        raise InputError("--against needs --answer")
    for file in (image, lens):
        if file is not None and not file.is_file():
            raise InputError(f"{file}: no such file")
    prompt: Any = text
    if chat or system is not None or image:
        parts = [{"type": "image", "path": str(image)}, {"type": "text", "text": text}]
        prompt = [] if system is None else [{"role": "system", "content": system}]
        prompt.append({"role": "user", "content": parts if image else text})
    out.check()

    from lenstap.report.directions import saved_directions
    from lenstap.studies.look.study import look

    settings |= {"lens": lens and _jacobian_lens(lens)}
    settings |= {"directions": directions and saved_directions(directions)}
    network, tokenizer = model.load()
    answers = answer if against is None else (answer, against)
    # A picture needs the model's processor, which is found where no tokenizer is given.
    tokenizer = None if image else tokenizer
    out.finish(look(network, prompt, answers=answers, tokenizer=tokenizer, **settings))


def _jacobian_lens(file: Path) -> Any:
    from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

    try:
        return JacobianLens.load(str(file))
    except Exception as error:  # Unpickling can raise anything.
        raise InputError(f"{file} is no saved JacobianLens: {first_line(error)}") from error
