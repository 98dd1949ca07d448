"""lenstap demo"""

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output

# "... light in" goes on with the sense's own name, so the readout needs nothing learned.
_SUFFIX = " in"
_CONTRAST = {"weight": " weight", "color": " color"}


@click.command("demo")
@options.model()
@options.seed
@options.output
def command(model: ModelChoice, seed: int, out: Output) -> None:
    """Follow "light" through a model, then test what drives the logits."""
    out.check()
    network, tokenizer = model.load()

    import lenstap as lt
    from lenstap.instrument.text.encoding import encode_after

    drift = lt.drift(
        network, "builtin:light", tokenizer=tokenizer, seed=seed, progress=out.progress
    )
    work = out.work_folder()
    out.keep(drift)
    spelled = [encode_after(tokenizer, _SUFFIX, word) for word in _CONTRAST.values()]
    causal = lt.causal(
        network,
        "builtin:light-causal",
        # A tokenizer that splits those words leaves no independent readout, as the report says.
        contrast=_CONTRAST if all(len(ids) == 1 for ids in spelled) else None,
        suffix=_SUFFIX,
        tokenizer=tokenizer,
        seed=seed,
        checkpoint=work,
        progress=out.progress,
    )
    out.finish(drift, causal)
