"""The manual's Python runs in an empty folder, its commands exist, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import click
import pytest
import torch
from transformers import AutoTokenizer

import lenstap as lt
from lenstap.cli.main import main
from tests.models import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_MODEL_NAME = re.compile(r'"(EleutherAI|openai-community|distilbert|HuggingFaceTB)/[\w.-]+"')


def python_blocks(text):
    return re.findall(r"^```py(?:thon)?\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def programs():
    """A page's blocks run together, but each task of the guide must run without the others."""
    for page in PAGES:
        parts = {page.name: (text := page.read_text(encoding="utf-8"))}
        if page.name == "guide.md":
            opening, *tasks = text.split("\n## ")
            parts = {task.split("\n")[0]: opening + task for task in tasks if python_blocks(task)}
        for name, part in parts.items():
            if blocks := python_blocks(part):
                yield pytest.param(blocks, id=name.replace(" ", "-"))


@pytest.fixture(scope="module")
def small_gpt2(tmp_path_factory):
    """Random weights and six blocks. As in GPT-2, plain words are one token, and none pads."""
    texts = [block for page in PAGES for block in python_blocks(page.read_text("utf-8"))]
    texts += [file.read_text("utf-8") for file in ROOT.glob("lenstap/studies/**/data/*.csv")]
    words = sorted(set(re.findall("[A-Za-z]+", " ".join(texts))))
    tokenizer = tiny_tokenizer().train_new_from_iterator([f" {word}" for word in words], 10**4)
    tokenizer.pad_token = None
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    shape = {"hidden_size": 16, "num_hidden_layers": 6, "num_attention_heads": 4}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    folder = tmp_path_factory.mktemp("small-gpt2")
    tiny_model(**shape, **ends, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")  # Random weights earn many.
@pytest.mark.parametrize("blocks", list(programs()))
def test_python_blocks_run(blocks, small_gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Figures are built but not rendered, which is slow, and which each page's own test does.
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    model, tokenizer = lt.load_model(small_gpt2), AutoTokenizer.from_pretrained(small_gpt2)
    names = {"lt": lt, "torch": torch, "model": model, "tokenizer": tokenizer}
    for number, block in enumerate(blocks, 1):
        source = _MODEL_NAME.sub(lambda _: repr(small_gpt2), block)
        exec(compile(source, f"Python block {number}", "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `top`\n```sh\n# comment\n```\n"
        '[a](#the-top) [b](a.md#comment) [c](b.md) <img src="c.png"> [d](https://example.org)'
    )
    assert broken_links(page) == ["a.md#comment", "b.md", "c.png"]


def test_the_readme_lists_every_page():
    linked = {link.partition("#")[0] for link in _links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in PAGES[1:]} - linked == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_their_flags(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    lines = re.findall(r"^(?:torchrun .*-m )?lenstap ([a-z]+ .*)", _shell(text), re.MULTILINE)
    for line in lines + re.findall(r"`lenstap ([a-z][^`]*)`", text):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group) and words:
            command = command.get_command(None, words.pop(0))
        assert command is not None, line
        known = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        used = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert used - known - {"--help"} == set(), line


def broken_links(page):
    broken = []
    for link in _links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(link)
    return broken


def _links(page):
    found = re.findall(r'(?:\]\(|(?:src|href)=")([^)"]+)', _prose(page))
    return [link for link in found if not link.startswith(("http:", "https:"))]


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def _prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def _shell(text):
    return "".join(re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
