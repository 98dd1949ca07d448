from collections import Counter

import pytest

from lenstap.studies.decisions.task import read_task
from tests.models import shared_data

FOUR = [
    "request_refund",
    "Refund_not_showing_up",
    "transaction_charged_twice",
    "card_payment_not_recognised",
]
EIGHT = [
    *FOUR,
    "pending_card_payment",
    "declined_card_payment",
    "reverted_card_payment?",
    "card_payment_fee_charged",
]


@pytest.mark.parametrize(("name", "labels"), [("four-way", FOUR), ("eight-way", EIGHT)])
def test_the_articles_tasks_come_out_of_banking77(name, labels):
    task = read_task(shared_data("banking77/test.csv"), task=name, examples="builtin:examples")
    assert Counter(message.label for message in task.messages) == dict.fromkeys(labels, 40)
    assert sorted(example.label for example in task.examples) == sorted(labels)
    assert task.caveats == (
        "The built-in examples were written for lenstap and are model-labelled.",
    )


def test_a_task_picks_its_rows_and_says_when_some_are_missing(tmp_path):
    path = tmp_path / "test.csv"
    path.write_text("Text;Category\nWhere is it?;card_arrival\nRefund me;request_refund\n")
    task = read_task(path, task="eight-way")
    assert list(task.labels) == EIGHT
    assert [(message.id, message.text) for message in task.messages] == [("2", "Refund me")]
    assert "this input has 1" in task.caveats[0]


def test_the_built_in_pairs_are_twelve_balanced_contrasts():
    task = read_task("builtin:pairs")
    assert Counter(message.label for message in task.messages) == dict.fromkeys(FOUR, 6)
    assert set(Counter(message.group for message in task.messages).values()) == {2}
    assert len({(message.group, message.label) for message in task.messages}) == 24
