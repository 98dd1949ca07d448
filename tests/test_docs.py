"""Every Python block of the manual runs, in order within its page, in an empty folder."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import lenstap as lt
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
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
