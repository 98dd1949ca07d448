"""The terminal cuts long tables, so a page marks the rows that its findings name."""

import lenstap as lt
from lenstap.report.pages import corpus, memory, windows
from tests.models import random_tokens, tiny_model


def named_rows(module, result):
    page = module.page(result.tables, result.manifest)
    return page.tables[0].frame.iloc[list(page.tables[0].named)], " ".join(page.findings)


def test_windows_and_memory_mark_the_rows_that_they_name():
    model, drift, profile = tiny_model(), lt.Windowed(lt.Identity(), steps=1), lt.Memory()
    with lt.watch(model, drift, profile):
        for step in range(2):
            model(random_tokens() // (1 + step))
    rows, findings = named_rows(windows, drift.result())
    assert f"changes most at state {rows.state.item()}," in findings
    rows, findings = named_rows(memory, profile.result())
    held, rise = rows.layer
    assert f"holds most is {held}," in findings and f"in {rise} (forward)" in findings


def test_corpus_marks_the_rows_that_it_names(tokenizer):
    rows, findings = named_rows(corpus, lt.corpus(tiny_model(), ["a b c"], tokenizer=tokenizer))
    most, least = rows.state
    assert f"most alike at state {most}," in findings
    assert f"least alike at state {least}," in findings
