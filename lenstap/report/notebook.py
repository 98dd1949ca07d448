"""A report in a notebook, with nothing written to disk."""

from collections.abc import Iterable

from matplotlib.figure import Figure

from lenstap.core.result import Result
from lenstap.report.markup import Section, render
from lenstap.report.page import draw_page
from lenstap.report.saving import as_results, plain
from lenstap.report.text import printable


class Report:
    """Displays as the report does. `findings` and `figures` are there to use elsewhere."""

    def __init__(self, sections: list[Section]) -> None:
        self._sections = sections
        self.findings = [finding for section in sections for finding in section.page.findings]
        #: By the names that their files would have; of two with one name, the last.
        self.figures: dict[str, Figure] = {
            chart.name: chart.figure for section in sections for chart in section.page.figures
        }

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.findings))

    def _repr_html_(self) -> str:
        return render(self._sections, "body.html")


def show(results: Result | Iterable[Result]) -> Report:
    """The findings, figures and tables of one result or several. End a cell with it."""
    sections = []
    for result in as_results(results):
        manifest = plain(result.manifest)
        page = draw_page(result.kind, result.tables, manifest, result.caveats)
        sections.append(Section(page, manifest))
    return Report(sections)
