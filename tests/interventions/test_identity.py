"""A user's function is known by its code and what it refers to, in any process."""

import os
import subprocess
import sys
import threading

import pytest
import torch

import lenstap as lt
from lenstap.core.identity import identity_of
from tests.interventions.test_pairs import CLEAN, CORRUPT
from tests.models import tiny_model, tiny_tokenizer

SOURCE = """
import dataclasses, functools, re, numpy, torch
WORDS, TABLE, ARRAY = {"a", "b", "c", "d"}, torch.arange(5000.0), numpy.arange(11)

@functools.cache
def helper(n, base=12):
    return helper(n - 1) * 13 if n else base

@dataclasses.dataclass
class Scorer:
    weight: float
    @property
    def twice(self): return 14 * self.weight
    @staticmethod
    def shift(): return 15
    def score(self, x): return x * self.twice + self.shift()

def make(bias, scorer=Scorer(16), pattern=re.compile("17")):
    @torch.no_grad()
    def metric(logits, pair):
        sizes = [len(WORDS) + TABLE[i] + ARRAY[i] for i in pair]
        return scorer.score(logits.max()) + helper(2) + bias + sum(sizes), pattern
    return metric

metric = functools.partial(make(18), pair=[19])
"""


def identity_in(source):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return identity_of(scope["metric"])


def test_any_change_to_what_a_function_refers_to_changes_its_identity():
    changes = [(str(number), "99") for number in range(11, 20)]
    changes += [('"d"', '"e"'), ("5000.0)", "5000.0).clamp(max=4998)"), ("max()", "min()")]
    found = {identity_in(SOURCE.replace(*change)) for change in changes}
    assert len(found | {identity_in(SOURCE)}) == len(changes) + 1
    assert identity_in("\n# A remark.\n" + SOURCE) == identity_in(SOURCE)


def test_a_new_process_finds_the_same_identity():
    script = f"from lenstap.core.identity import *\n{SOURCE}\nprint(identity_of(metric))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.stdout.decode().strip() == identity_in(SOURCE), done.stderr


def test_an_edit_of_the_users_own_module_is_seen(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for body in ("1", "22", "1"):
        (tmp_path / "own_metrics.py").write_text(f"def value(): return {body}")
        found.append(identity_in("import own_metrics\nmetric = lambda: own_metrics.value()"))
        del sys.modules["own_metrics"]
    assert found[0] == found[2] != found[1]


def test_models_and_tokenizers_count_by_what_they_hold():
    def identity(seed):
        model, tokenizer = tiny_model(seed=seed), tiny_tokenizer()
        return identity_of(lambda text: model(**tokenizer(text)))

    assert identity(0) == identity(0) != identity(1)


@pytest.mark.filterwarnings("ignore::lenstap.LenstapWarning")
def test_a_checkpoint_tells_apart_metrics_that_differ_on_patched_runs_alone(tmp_path):
    model = tiny_model()
    ends = model(torch.tensor([CLEAN, CORRUPT]).flatten(0, 1)).logits[:, -1].detach()

    def patched(limit):
        def far_from_every_mixture(logits, pair):
            start, step = ends[pair], ends[pair + 2] - ends[pair]
            along = torch.cosine_similarity(logits - start + step, step)
            return (along < limit).float()

        options = {"metric": far_from_every_mixture, "checkpoint": tmp_path, "site": "mlp_out"}
        return lt.sweep(model, CLEAN, CORRUPT, **options).patched

    assert not patched(-2).any()
    assert patched(0.999).any()
    assert not patched(-2).any()
    assert len(list(tmp_path.iterdir())) == 2


def test_what_cannot_be_hashed_is_never_taken_for_the_same():
    lock = threading.Lock()
    with pytest.warns(lt.LenstapWarning, match="cannot be hashed.*lock"):
        assert identity_of(lock.locked) != identity_of(lock.locked)
