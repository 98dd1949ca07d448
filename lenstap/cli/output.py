"""A command's --out folder: checked before the work, and filled after it."""

import json
import os
import shutil
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lenstap.cli.ranks import is_first_rank, wait_for_ranks
from lenstap.cli.request import Request, command_words
from lenstap.cli.terminal import AFTER_INTERRUPTION, say, say_page
from lenstap.core.errors import InputError
from lenstap.core.files import PARTIAL_SUFFIX
from lenstap.report import folder as layout

if TYPE_CHECKING:
    from lenstap.core.result import Result

# Resumable work, and beside it the request that it belongs to.
_UNFINISHED, _REQUEST, _WORK = ".unfinished", "request.json", "work"
_CLUTTER = (".DS_Store", "Thumbs.db", ".ipynb_checkpoints", ".gitkeep", f".*{PARTIAL_SUFFIX}")


class Output:
    def __init__(
        self, context: click.Context, path: Path | None, overwrite: bool, figure_format: str | None
    ) -> None:
        self.path = (path or Path("out", "-".join(command_words(context)))).expanduser()
        self.overwrite = overwrite
        #: Whether this process should draw progress bars.
        self.progress = is_first_rank() and not os.environ.get("TQDM_DISABLE")
        self._context = context
        self._figure_format = figure_format
        self._request: Request
        self._own: Collection[str] = ()

    def check(
        self, *, own: Collection[str] = (), ignore: Collection[str] = (), heed: Collection[str] = ()
    ) -> None:
        """Refuse a folder that holds anything but this same request's results. Writes nothing.

        `own` has glob patterns for what the command itself writes there, and `ignore` names
        parameters that do not change its results, such as a batch size. `heed` names those that
        change no other command's results, but do change these.
        """
        self._request, self._own = Request(self._context, self.path, ignore, heed), own
        earlier = self._require_no_other_results()
        ours = (*_CLUTTER, *own, _UNFINISHED)
        foreign = sorted(name for name in self._names() if not _matches(name, ours))
        if foreign and not earlier and not self.overwrite:
            # Its own files would be replaced, and nobody should be advised into that.
            at_risk = any(_matches(name, own) for name in self._names())
            advice = "" if at_risk else ", or pass --overwrite to write beside them"
            raise InputError(
                f"{self.path} holds other files, such as {foreign[0]}; choose another --out{advice}"
            )

    def work_folder(self) -> Path:
        """Where to keep resumable work, which lasts until `finish`. Every rank must call this.

        It discards the unfinished work of another request, so call it once the model has loaded.
        """
        unfinished = self.path / _UNFINISHED
        if is_first_rank():
            if self._request.difference(self._unfinished_request()):
                self._require_no_other_results()
                self._discard_unfinished()
            (unfinished / _WORK).mkdir(parents=True, exist_ok=True)
            layout.write_file(unfinished / _REQUEST, json.dumps(self._request.record).encode())
        wait_for_ranks()
        # A command with files of its own starts them again under --overwrite.
        how = " without --overwrite" if self.overwrite and self._own else ""
        self._promise(f"Finished work is kept; repeat the command{how} to go on.")
        return unfinished / _WORK

    def finish(self, *results: "Result", keep_work: bool = False) -> None:
        """Save and print the results, on the first rank. `keep_work` lets a repeat mend gaps."""
        if is_first_rank():
            self.keep(*results)
            if not keep_work:
                self._discard_unfinished()
            self._promise(f"The tables are saved; 'lenstap report {self.path}' draws them.")
            show_report(self.path, self._figure_format)

    def keep(self, *results: "Result") -> None:
        """Save the tables so far, so that `lenstap report` can draw them after an interruption."""
        from lenstap.report.saving import write_tables

        if is_first_rank():
            self._require_no_other_results()  # Another command may have finished here since.
            write_tables(list(results), self.path, overwrite=True, request=self._request.record)
            if AFTER_INTERRUPTION not in self._context.meta:
                self._promise(f"The tables so far are saved in {self.path}.")

    def _promise(self, sentence: str) -> None:
        """What Ctrl-C will say from now on."""
        self._context.meta[AFTER_INTERRUPTION] = sentence

    def _require_no_other_results(self) -> bool:
        """Whether there are earlier results at all."""
        layout.require_writable(self.path)
        manifest = layout.read_manifest(self.path)
        earlier = [] if manifest is None else [("results", manifest.get("request"))]
        started = self._unfinished_request()
        has_work = any((self.path / _UNFINISHED / _WORK).glob("*")) or any(
            _matches(name, self._own) for name in self._names()
        )
        if started is not None and (has_work or not self._request.difference(started)):
            earlier.append(("unfinished results", started))
        for what, request in earlier:
            if (difference := self._request.difference(request)) and not self.overwrite:
                raise InputError(
                    f"{self.path} holds {what} {difference}; choose another --out, or "
                    "pass --overwrite to replace them"
                )
        return bool(earlier)

    def _unfinished_request(self) -> object:
        try:
            return json.loads((self.path / _UNFINISHED / _REQUEST).read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return None

    def _discard_unfinished(self) -> None:
        if (self.path / _UNFINISHED / _REQUEST).exists():
            shutil.rmtree(self.path / _UNFINISHED)

    def _names(self) -> list[str]:
        return [path.name for path in self.path.iterdir()] if self.path.is_dir() else []


def show_report(folder: Path, figure_format: str | None) -> None:
    from lenstap.report.saving import redraw

    for page in redraw(folder, figure_format):
        say_page(page)
    say(f"\nReport: {folder / layout.REPORT}")


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
