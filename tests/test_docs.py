"""Every Python block of the manual runs, in order within its page, in an empty folder."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import lenstap as lt
from tests.models import tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_MODEL_NAME = re.compile(r'"(EleutherAI|openai-community|distilbert|HuggingFaceTB)/[\w.-]+"')


def python_blocks(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def narrow_gpt2(tmp_path_factory):
    """GPT-2's tokens, blocks and heads, with random weights and a fraction of its width."""
    folder = tmp_path_factory.mktemp("narrow-gpt2")
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    shape = {"hidden_size": 24, "num_hidden_layers": 12, "num_attention_heads": 12}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    tiny_model(**shape, **ends, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.pretrained
@pytest.mark.parametrize("page", filter(python_blocks, PAGES), ids=lambda page: page.name)
def test_python_blocks_run(page, narrow_gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = lt.load_model(narrow_gpt2), AutoTokenizer.from_pretrained(narrow_gpt2)
    names = {"lt": lt, "torch": torch, "model": model, "tokenizer": tokenizer}
    for number, block in enumerate(python_blocks(page), 1):
        source = _MODEL_NAME.sub(lambda _: repr(narrow_gpt2), block)
        exec(compile(source, f"{page.name}, Python block {number}", "exec"), names)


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
