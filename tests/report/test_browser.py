"""Reports in a real browser. What a page shows is compared with the tables that it came from."""

import re
import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch

import lenstap as lt
from lenstap.report.pages import circuit as circuit_page
from lenstap.report.pages import look as look_page
from lenstap.report.pages import steering as steering_page
from lenstap.report.text import printable, running_text
from tests.models import WIDTH, random_tokens, tiny_model, tiny_tokenizer
from tests.report.samples import HOSTILE, hostile_decisions, numbers

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
#: Each is one token.
MARKUP = ["</script>", "<img src=x>", "<!--", '"&amp;']
PROMPT = f"The bank{''.join(MARKUP)}\n light"
VECTOR = torch.arange(WIDTH).sin()


@pytest.fixture(scope="module")
def opened():
    """Opens a report, and afterwards checks that it fitted, fetched nothing and had no error."""

    @contextmanager
    def open_(report, width=700, **options):
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        problems, requests = [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.close()
        assert (problems, requests) == ([], [report.as_uri()])

    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        yield open_
        browser.close()


@pytest.fixture(scope="module")
def marked_up():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(MARKUP)
    return tiny_model(vocab_size=len(tokenizer)), tokenizer


@pytest.fixture(scope="module")
def view(marked_up):
    return lt.look(marked_up[0], PROMPT, directions={MARKUP[1]: VECTOR}, tokenizer=marked_up[1])


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def assert_shows(shown, values, atol=0.0051):
    """Numbers have three digits, and at most two decimals."""
    shown = [float(text.removesuffix("%")) for text in shown]
    np.testing.assert_allclose(shown, np.asarray(values, float), rtol=0.005, atol=atol)


def assert_coloured_by(page, selector, values):
    """The darker a token, the larger the size of its value."""
    colours = page.locator(selector).evaluate_all("all => all.map(one => one.style.background)")
    channels = np.array([re.findall(r"\d+", colour) for colour in colours], float)
    depth = 255 - channels.min(1)
    assert np.corrcoef(depth, np.abs(values))[0, 1] > 0.999


def test_a_report_alone_opens_with_its_figures_and_shows_hostile_text_as_text(opened, tmp_path):
    saved = lt.save([hostile_decisions(), numbers(note=HOSTILE[2])], tmp_path / "out")
    with opened(saved.rename(tmp_path / "alone.html"), width=420) as page:
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        text = page.inner_text("body")
        assert page.locator("script").count() == 0
        assert texts(page, "#result-1 h2") == ["Figures", "Tables", "Caveats", "Manifest"]
    assert len(widths) == 3
    assert min(widths) > 500
    for hostile in (*HOSTILE[:4], r"\x1b[2J"):
        assert hostile in text
    assert text.index("always giving the commonest label") < text.index("Figure 1")


def test_picking_a_token_a_measure_and_a_head_shows_the_tables_values(opened, view, tmp_path):
    by_state = view.tokens.sort_values(["state", "position"])
    with opened(lt.save(view, tmp_path)) as page:
        assert texts(page, ".cells thead th")[1:] == list(map(printable, view.text.token))
        assert set(MARKUP) < set(texts(page, ".text span"))
        assert texts(page, ".cells td") == list(map(printable, by_state.top))
        projection = f"projection {MARKUP[1]}"
        for label in ("identity", "norm", projection):
            page.get_by_label("Measure").select_option(label)
            assert_shows(texts(page, ".cells td"), by_state[label.replace(" ", "_", 1)])
        assert_coloured_by(page, ".cells td", by_state.iloc[:, -1])

        page.locator(".cells tbody tr").nth(2).locator("td").nth(3).click()
        assert texts(page, ".token h3") == [f"{view.text.token[3]} at position 3, state 2"]
        best = view.predictions.query("position == 3 and state == 2")
        assert texts(page, ".predictions code") == list(map(printable, best.token))
        assert_shows(texts(page, ".predictions b"), 100 * best.prob, 0.056)
        curve = page.get_by_role("img", name="identity").get_attribute("aria-label")
        assert_shows(curve.split(": ")[1].split(", "), view.tokens.query("position == 3").identity)

        page.get_by_label("Block").select_option("1")
        page.get_by_label("Head").select_option("2")
        page.locator(".text span").nth(4).click()
        weights = view.attention.query("layer == 1 and head == 2 and position == 4").weight
        weights = np.pad(weights, (0, len(view.text) - 5))
        titles = page.locator(".text span").evaluate_all("all => all.map(one => one.title)")
        assert_shows(titles, 100 * weights, 0.051)
        assert_coloured_by(page, ".text span", weights)

        shares = view.attribution.set_index("component")
        *names, _ = texts(page, ".attribution li > :first-child")
        assert names == shares.logit.abs().nlargest(10).index.tolist()
        rest = shares.logit.drop(names).sum()
        assert_shows(texts(page, ".attribution b"), [*shares.logit[names], rest])
        button = page.locator(".attribution button").last
        button.click()
        chosen = [int(page.get_by_label(name).input_value()) for name in ("Block", "Head")]
        assert chosen == shares.loc[button.text_content(), ["layer", "head"]].tolist()


def test_the_keyboard_reaches_the_measure_the_grid_the_head_and_the_text(opened, view, tmp_path):
    last = len(view.text) - 1
    with opened(lt.save(view, tmp_path)) as page:
        for key in ("Tab", "ArrowDown", "Tab", "ArrowLeft", "ArrowUp"):
            page.keyboard.press(key)
        assert page.get_by_label("Measure").input_value() == "prob. of the output"
        assert f"position {last - 1}, state 3" in page.inner_text(".token h3")
        for key in ("Tab", "Home", "Tab", "End", "Tab", "Home", "ArrowRight"):
            page.keyboard.press(key)
        weights = view.attention.query("layer == 0 and head == 3 and position == 1").weight
        assert_shows(texts(page, ".attention b"), 100 * weights.nlargest(2), 0.051)


def test_only_our_script_may_run_and_without_it_findings_and_tables_show(opened, view, tmp_path):
    report = lt.save(view, tmp_path)
    with opened(report, java_script_enabled=False) as page:
        assert "the model predicts" in page.inner_text(".findings")
        assert page.locator(".panel").count() == 0
        assert set(MARKUP) < set(texts(page, "td"))
    report.write_text(report.read_text().replace('"use strict";', '"use strict"; '))
    with pytest.raises(AssertionError, match="Content Security Policy"), opened(report):
        pass


def test_a_notebook_gets_the_view_in_a_frame_and_a_long_prompt_is_cut(
    opened, view, tmp_path, monkeypatch
):
    monkeypatch.setattr(look_page, "MOST_TOKENS", 3)
    (cell := tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{view._repr_html_()}")
    with opened(cell) as page:
        frame = page.frame_locator("iframe")
        frame.locator(".cells td").first.click()
        assert f"position {len(view.text) - 3}, state 0" in texts(frame, ".token h3")[0]
        assert f"the last 3 of {len(view.text)} tokens" in texts(frame, "main")[0]
        assert "the model predicts" in page.inner_text(".findings")


def test_a_long_text_in_several_scripts_reads_as_written_and_shows_the_picked_token(
    opened, tmp_path
):
    prompt = "\n" * 20 + "שלום 12 bank 🤖"
    view = lt.look(tiny_model(), prompt, tokenizer=(tokenizer := tiny_tokenizer()))
    assert len(tokenizer.encode("🤖")) == 4
    with opened(lt.save(view, tmp_path)) as page:
        shown = texts(page, ".text span")
        assert "".join(shown).replace("·", "") == printable(prompt)
        assert shown[-4:] == ["·", "·", "·", "🤖"]
        box, last = (page.locator(one).last.bounding_box() for one in (".text", ".text span"))
        assert box["y"] < last["y"] < box["y"] + box["height"] - last["height"]
        left = [page.locator(".text span", has_text=char).bounding_box()["x"] for char in "12לש"]
        assert left == sorted(left)
    assert running_text(["a\\xe6", "b", "\\", "xe6"]) == ["a\\xe6", "b", "\\", "xe6"]


def test_a_model_without_a_lens_attention_or_attribution_shows_the_rest(opened, tmp_path):
    model = tiny_model("mamba", head="", state_size=4)
    view = lt.look(model, "The bank", tokenizer=tiny_tokenizer())
    with opened(lt.save(view, tmp_path)) as page:
        assert_shows(
            texts(page, ".cells td"), view.tokens.sort_values(["state", "position"]).identity
        )
        assert page.locator(".attention, .attribution").count() == 0
        for part in ("Attention is left out", "the attribution are left out"):
            assert part in page.inner_text(".caveats")


def test_a_steering_reports_texts_are_coloured_by_its_tokens(
    opened, marked_up, tmp_path, monkeypatch
):
    model, tokenizer = marked_up
    options = {"states": [1], "strengths": [2], "max_new_tokens": 4, "temperature": 1.0}
    prompts = [PROMPT, "The river", "A light"]
    result = lt.steering_sweep(model, VECTOR, prompts, score=len, tokenizer=tokenizer, **options)
    monkeypatch.setattr(steering_page, "MOST_TOKENS", 2 * 3 * 4)
    texts_kept = result.generations.query("prompt_id < 2")
    with opened(lt.save(result, tmp_path)) as page:
        assert "the first 2 of 3 prompts" in page.inner_text("main")
        assert MARKUP[1] in page.inner_text(".texts")
        assert page.get_by_label("Setting").input_value() == "state 1, strength 2, steered"
        page.get_by_label("Setting").select_option("state 1, strength 2, random direction")
        own = result.tokens.merge(texts_kept.query("direction == 'random'").generation)
        assert texts(page, ".text span") == [
            token for _, text in own.groupby("generation") for token in running_text(text.token)
        ]
        assert_coloured_by(page, ".text span", own.projection)
        page.get_by_label("Colour").select_option("loss")
        page.locator(".text span").first.click()
        page.keyboard.press("ArrowRight")
        assert_shows(texts(page, "output")[0].split()[-1:], own.loss[1:2])


def test_an_edge_into_a_shared_key_is_drawn_to_the_heads_that_share_it():
    sizes = {"n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "parallel": False, "d_model": 8}
    ends = [("input", "a0.h1<k>"), ("input", "a0.h1<q>")]
    ends += [(f"a0.h{head}", "logits") for head in (1, 2, 3)]
    edges = pd.DataFrame(ends, columns=["sender", "receiver"])
    lines = circuit_page._lines(edges, {"graph": sizes}).query("sender == 'input'")
    assert (lines.node + lines.inlet).tolist() == ["a0.h2k", "a0.h3k", "a0.h1q"]


def test_a_circuits_slider_draws_the_edges_of_each_size(opened, tmp_path):
    clean, corrupt = random_tokens(4, 5), random_tokens(4, 5, seed=1)
    found = lt.circuit(tiny_model("llama"), clean, corrupt, answers=(1, 2), sizes=[20, 60], steps=2)
    drawn = {}
    with opened(lt.save(found, tmp_path)) as page:
        slider = page.get_by_role("slider")
        slider.press("End")
        for _ in range(int(slider.input_value()) + 1):
            size = int(slider.get_attribute("aria-valuetext"))
            drawn[size] = set(texts(page, "svg path")), page.inner_text("output")
            # Two heads share each key and value. An edge into them ends at heads that send on.
            senders = {name.split(" → ")[0] for name in drawn[size][0]}
            assert set(texts(page, "svg text")) == senders | {"logits"}
            assert f": {len(drawn[size][0])} edges" in drawn[size][1]
            slider.press("ArrowLeft")
    names = found.edges.sender + " → " + found.edges.receiver
    for size, share in zip(
        found.faithfulness["size"], found.faithfulness.faithfulness, strict=True
    ):
        edges, said = drawn.pop(size)
        assert edges == set(names[found.edges["size"] <= size]) != set()
        assert f"keeps {share:z.0%} of the gap" in said
    assert len({len(edges) for edges, _ in drawn.values()}) > 2
    for size, (edges, said) in drawn.items():
        assert edges <= set(names[found.edges["rank"] <= size])
        assert "Not tested" in said
