import shutil

import pytest

import lenstap as lt
from tests.report.samples import HOSTILE, hostile_decisions, numbers

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_a_report_alone_opens_with_its_figures_and_shows_hostile_text_as_text(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    saved = lt.save([hostile_decisions(), numbers(note=HOSTILE[2])], tmp_path / "out")
    report = saved.rename(tmp_path / "alone.html")
    problems, requests = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 420, "height": 800})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        text, scripts = page.inner_text("body"), page.locator("script").count()
        headings = page.locator("#result-1 h2").all_text_contents()
        width = page.evaluate("document.documentElement.scrollWidth")
        browser.close()
    assert (problems, requests, scripts) == ([], [report.as_uri()], 0)
    assert len(widths) == 3
    assert min(widths) > 500
    for hostile in (*HOSTILE[:4], r"\x1b[2J"):
        assert hostile in text
    assert text.index("always giving the commonest label") < text.index("Figure 1")
    assert headings == ["Figures", "Tables", "Caveats", "Manifest"]
    assert width <= 420
