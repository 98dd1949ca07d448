"""The `lenstap` command: finds each subcommand on demand, and turns errors into messages."""

import os
from importlib import import_module
from typing import Any

import click

from lenstap import __version__
from lenstap.cli.terminal import AFTER_INTERRUPTION, clean_warnings, debugging, tell
from lenstap.core.errors import InputError, LenstapError, first_line

# Each is `command` in the module of its name. The summaries stand here so that --help imports none.
COMMANDS = {
    "demo": "Follow 'light' through Pythia-160M, then run the causal test.",
    "look": "Explore one prompt: the lens, attention and attribution.",
    "drift": "Follow marked words through every state of a model.",
    "causal": "Test whether the separation of senses drives the logits.",
    "steer": "Steer generated text, and measure what that costs.",
    "patch": "Sweep patches between clean and corrupt prompts.",
    "trace": "Trace where a model recalls facts, under noise.",
    "edges": "Patch the paths between heads and MLPs.",
    "circuit": "Find a few edges that do a task, and test them.",
    "compare": "Measure what changed between checkpoints or stored runs.",
    "capture": "Store the states of a corpus as HDF5, resumably.",
    "corpus": "Measure anisotropy and drift over a whole corpus.",
    "inspect": "Describe and verify a stored run.",
    "report": "Redraw a report from its saved tables.",
    "profile": "Measure or estimate memory, layer by layer.",
    "decide": "Compare fixed choice with generated labels.",
    "check": "Say what lenstap can do on a model.",
}
_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130
_LESS_MEMORY = "Try smaller batches, a smaller --dtype or another --device."


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"lenstap.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with clean_warnings():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            tell(f"\nInterrupted. {ctx.meta.get(AFTER_INTERRUPTION, '')}".rstrip())
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:  # As after `| head`; click exits quietly.
            raise
        except (LenstapError, OSError) as error:
            if debugging():
                raise
            tell(f"Error: {error}")
            ctx.exit(_BAD_INPUT if isinstance(error, InputError) else _FAILED)
        except (click.exceptions.Exit, click.Abort):  # RuntimeErrors, which --help raises too.
            raise
        except (RuntimeError, MemoryError) as error:
            from lenstap.instrument.memory.failure import is_out_of_memory

            if debugging() or not is_out_of_memory(error):
                raise
            tell(f"Error: out of memory ({first_line(error)}). {_LESS_MEMORY}")
            ctx.exit(_FAILED)


@click.group(
    "lenstap",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with 'lenstap demo'. 'lenstap COMMAND --help' lists a command's options.",
)
@click.version_option(__version__, prog_name="lenstap")
def main() -> None:
    """Watch the residual stream of a language model, and test what drives its logits."""
    if not debugging():
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
