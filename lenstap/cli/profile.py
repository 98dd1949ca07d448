"""lenstap profile"""

from typing import Any

import click

from lenstap.cli import options
from lenstap.cli.options import ModelChoice
from lenstap.cli.output import Output
from lenstap.cli.ranks import is_first_rank
from lenstap.cli.terminal import say
from lenstap.core.errors import InputError, LenstapError
from lenstap.core.units import parse_size

_TRACE = "memory_trace.json"


@click.command("profile")
@options.model()
@options.count("--batch", "Rows in a step.", 1)
@options.count("--length", "Tokens in a row.", 128)
@options.choice(
    "--mode",
    ("train", "inference", "generate"),
    "inference keeps the KV cache and all logits; generate only the last position's.",
)
@options.choice("--optimizer", ("adamw", "fused-adamw", "sgd", "none"), "For --mode train.")
@click.option("--checkpointing", is_flag=True, help="Recompute each block in backward.")
@click.option("--autocast", type=click.Choice(("bfloat16", "float16")), help="Mixed precision.")
@click.option("--lora", type=click.IntRange(1), metavar="RANK", help="Train LoRA adapters only.")
@click.option(
    "--lora-targets",
    metavar="NAMES",
    callback=lambda _, __, names: [name.strip() for name in names.split(",")] if names else [],
    help="Such as q_proj,v_proj or all-linear.  [default: peft's for the architecture]",
)
@click.option(
    "--freeze",
    metavar="PATTERN",
    multiple=True,
    help="Layers or parameters that do not train, such as embedding or 'blocks.[0-7]'. Repeatable.",
)
@click.option("--sublayers", is_flag=True, help="Give attention and MLP rows of their own.")
@options.count("--steps", "Steps to measure.", 2)
@click.option(
    "--estimate", is_flag=True, help="From the config alone, for a GPU unless --device is cpu."
)
@click.option("--card", metavar="SIZE", help="With --estimate: the largest batch for, say, 24GiB.")
@options.seed
@options.output
def command(
    model: ModelChoice,
    sublayers: bool,
    steps: int,
    estimate: bool,
    card: str | None,
    seed: int,
    out: Output,
    **work: Any,
) -> None:
    """Memory per layer, measured on random tokens or estimated from the config."""
    if card is not None:
        parse_size("--card", card)
        if not estimate:
            raise InputError(
                "--card goes with --estimate, which tries batches without running them"
            )
    if model.tensor_parallel > 1 and not estimate:
        raise InputError("--tensor-parallel goes with --estimate")
    out.check(own=(_TRACE,), heed=("device", "tensor_parallel"))

    from lenstap.instrument.memory.estimate import estimate_memory
    from lenstap.instrument.memory.failure import Failure
    from lenstap.instrument.memory.profile import write_trace
    from lenstap.instrument.memory.workload import Workload
    from lenstap.studies.profiling import profile_steps

    if estimate:
        out.finish(
            estimate_memory(
                model.name,
                dtype=model.dtype,
                device=model.device or "cuda",
                revision=model.revision,
                trust_remote_code=model.trust_remote_code,
                sublayers=sublayers,
                card=card,
                tensor_parallel=model.tensor_parallel,
                **work,
            )
        )
        if out.overwrite:  # An earlier measurement's trace would pass for this result's.
            (out.path / _TRACE).unlink(missing_ok=True)
        return
    workload = Workload(**work)
    result = profile_steps(
        model.load_weights(),
        workload,
        steps=steps,
        sublayers=sublayers,
        seed=seed,
        progress=out.progress,
    )
    out.finish(result)
    if is_first_rank():
        write_trace(result.timeline, out.path / _TRACE)
        say(f"Trace for ui.perfetto.dev: {out.path / _TRACE}")
    if failure := result.manifest["failure"]:
        raise LenstapError(f"{Failure(**failure)}; the profile up to there is in {out.path}")
