import math

import numpy as np
import pandas as pd
import pytest

import lenstap as lt
from lenstap.core import statistics
from lenstap.report.pages.decisions_findings import findings
from lenstap.studies.decisions import baselines
from lenstap.studies.decisions.scoring import Vocabulary

REVERTED, REFUND = "reverted_card_payment?", "request_refund"


def rows(system, answers, **columns):
    return [
        {"system": system, "label": label, "prediction": prediction}
        | {name: values[index] for name, values in columns.items()}
        for index, (label, prediction) in enumerate(answers)
    ]


def graded(system, marks):
    return rows(system, [("a", "a" if right else "b") for right in marks], id=range(len(marks)))


@pytest.mark.parametrize(
    ("label", "prediction", "kind", "normalised_valid", "normalised_right"),
    [
        (REVERTED, "reverted_card_payment", "punctuation", 1, 1),
        (REVERTED, "Reverted_card_payment?", "case", 1, 1),
        (REVERTED, '**"Reverted_card_payment".**', "case and punctuation", 1, 1),
        (REFUND, "This is about a refund, so I would say request_refund.", "explanation", 0, 0),
        (REFUND, "Label: request_refund", "explanation", 0, 0),
        (REFUND, "reverted_card_payment", "punctuation", 1, 0),
        (REFUND, "request refund", "unknown label", 0, 0),
        (REFUND, "?", "unknown label", 0, 0),
        (REFUND, "", "empty", 0, 0),
    ],
)
def test_each_failure_is_strictly_wrong(
    label, prediction, kind, normalised_valid, normalised_right
):
    result = lt.score_decisions(rows("s", [(label, prediction)]), task="eight-way")
    score = result.scores.iloc[0]
    assert (score["accuracy"], score["validity"]) == (0, 0)
    assert score["normalised_validity"] == normalised_valid
    assert score["normalised_accuracy"] == normalised_right
    assert result.invalid[["kind", "count"]].values.tolist() == [[kind, 1]]


def test_the_articles_counts_give_its_scores():
    answers = [
        *[(REFUND, REFUND)] * 271,
        *[(REFUND, REVERTED)] * 27,
        *[(REVERTED, "reverted_card_payment")] * 19,
        (REFUND, "reverted_card_payment"),
        (REVERTED, "Reverted_card_payment?"),
        (REFUND, "None of these labels fits the message."),
    ]
    result = lt.score_decisions(rows("s", answers), task="eight-way")
    score = result.scores.iloc[0]
    assert score[["accuracy", "validity", "normalised_accuracy", "chance"]].tolist() == (
        [271 / 320, 298 / 320, 291 / 320, 1 / 8]
    )
    kinds = result.invalid.set_index("kind")["count"].to_dict()
    assert kinds == {"punctuation": 20, "case": 1, "explanation": 1}
    cells = result.confusion.set_index(["label", "prediction"])["count"].to_dict()
    assert cells == {
        (REFUND, REFUND): 271,
        (REFUND, REVERTED): 27,
        (REVERTED, ""): 20,
        (REFUND, ""): 2,
    }


def test_labels_that_normalise_alike_are_never_guessed():
    vocabulary = Vocabulary(["C", "C#"])
    assert vocabulary.judge("C#") == ("C#", None)
    assert vocabulary.judge("c") == (None, "ambiguous")


@pytest.mark.parametrize(("right", "n"), [(0, 7), (3, 10), (159, 160), (24, 24)])
def test_wilsons_ends_are_the_shares_that_lie_two_errors_from_the_count(right, n):
    low, high = statistics.wilson_interval(right, n)
    assert low <= right / n <= high and low < high
    for end in (low, high):
        assert (right / n - end) ** 2 == pytest.approx(1.959964**2 * end * (1 - end) / n, abs=1e-7)


def test_the_paired_test_matches_messages_by_id():
    a, b = graded("x", [1] * 30 + [0] * 10), graded("y", [0] * 12 + [1] * 21 + [0] * 7)
    test = lt.score_decisions(a + b[::-1], labels=["a", "b"]).paired.iloc[0]
    assert (test["only_a"], test["only_b"], test["difference"]) == (12, 3, 9 / 40)
    assert test["p"] == pytest.approx(2 * sum(math.comb(15, k) for k in range(4)) / 2**15)
    assert 0 < test["low"] < test["difference"] < test["high"]


def test_equal_systems_have_p_one_and_several_pairs_are_corrected():
    marks = [1] * 10 + [0] * 5
    everything = graded("x", marks) + graded("y", marks) + graded("z", [0] * 15)
    paired = lt.score_decisions(everything, labels=["a", "b"]).paired
    assert paired.query("measure == 'accuracy'")["p"].tolist() == pytest.approx(
        [1, 3 * 2**-9, 3 * 2**-9]
    )
    assert statistics.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_the_interval_of_a_difference_covers_the_truth():
    draws = np.random.default_rng(0).multinomial(60, [0.2, 0.05, 0.75], 2000)
    intervals = [statistics.difference_interval(a, b, 60) for a, b, _ in draws]
    assert 0.93 < np.mean([low <= 0.15 <= high for low, high in intervals]) < 0.98


def test_without_ids_messages_match_by_text_or_by_a_checked_order():
    answers = [("a", "a"), ("b", "a")]
    by_text = rows("x", answers, text=["p", "q"]) + rows("y", answers[::-1], text=["q", "p"])
    assert lt.score_decisions(by_text).paired["difference"].tolist() == [0, 0]
    assert len(lt.score_decisions(rows("x", answers) + rows("y", answers)).paired) == 2
    shuffled = lt.score_decisions(rows("x", answers) + rows("y", answers[::-1]))
    assert shuffled.paired.empty
    assert any("no test" in caveat for caveat in shuffled.caveats)


def test_cost_needs_prices_and_complete_usage():
    answers = [("a", "a"), ("b", "b")]
    usage = {"input_tokens": [1000, 3000], "output_tokens": [10, 30]}
    everything = [
        *rows("priced", answers, **usage),
        *rows("unpriced", answers, **usage),
        *rows("gap", answers, input_tokens=[1000, None], output_tokens=[10, 30]),
        *rows("recorded", answers, cost=[0.25, 0.5]),
        *rows("half recorded", answers, cost=[0.25, None]),
        *rows("free", answers, cost=[0, 0]),
    ]
    scores = lt.score_decisions(everything, prices={"priced": (1, 5), "gap": (1, 5)}).scores
    nan = math.nan
    assert scores["cost"].tolist() == pytest.approx([0.0042, nan, nan, 0.75, nan, 0], nan_ok=True)
    assert (scores["cost_basis"].str.startswith("unavailable") == scores["cost"].isna()).all()


def test_missing_latency_is_left_out_and_milliseconds_are_converted():
    answers = [("a", "a")] * 3
    everything = rows("x", answers, latency_ms=[100, None, 300]) + rows("y", answers)
    x, y = (row for _, row in lt.score_decisions(everything).scores.iterrows())
    assert (x["latency_n"], x["latency_mean"]) == (2, pytest.approx(0.2))
    assert math.isnan(y["latency_mean"])


def test_calibration_error_weights_each_bin():
    answers = [("a", "a"), ("a", "b"), ("a", "a"), ("b", "b")]
    result = lt.score_decisions(rows("x", answers, confidence=[1, 0.9, 0.95, 0.5]))
    assert result.calibration["n"].tolist() == [1, 3]
    expected = 0.25 * 0.5 + 0.75 * (0.95 - 2 / 3)
    assert result.scores["calibration_error"][0] == pytest.approx(expected)


def test_all_bad_rows_are_named_together_or_skipped(tmp_path):
    path = tmp_path / "answers.csv"
    path.write_text(
        "system,id,label,prediction,latency\n"
        "x,1,null,null,1\nx,1,null,NA,1\nx,2,NA,NA,-1\ny,1,NA,NA,1\ny,3,,NA,1\n"
    )
    causes = r"(?s)row 3.*second prediction.*row 4.*0 or more.*row 5.*same id.*row 6.*empty"
    with pytest.raises(lt.InputError, match=causes):
        lt.score_decisions(path)
    with pytest.warns(lt.LenstapWarning, match="4 bad rows"):
        assert lt.score_decisions(path, skip_bad_rows=True).scores["accuracy"].tolist() == [1]


@pytest.mark.parametrize("prices", [{"nobody": (1, 1)}, {"x": 3}, {"x": (1, -1)}, {"x": "12"}])
def test_bad_prices_are_refused(prices):
    with pytest.raises(lt.InputError, match="price"):
        lt.score_decisions(graded("x", [1]), prices=prices)


def test_the_predictions_table_can_be_scored_again():
    result = lt.score_decisions(graded("x", [1, 0, 1]) + graded("y", [0, 0, 1]), labels=["a", "b"])
    again = lt.score_decisions(result.predictions, labels=["a", "b"])
    pd.testing.assert_frame_equal(again.scores, result.scores)


def test_saved_predictions_that_look_like_formulas_score_the_same(tmp_path):
    labels = ["+ve", "-ve"]
    answers = [("+ve", "+ve"), ("-ve", "+ve"), ("-ve", "'-ve"), ("-ve", "=1+1")]
    first = lt.score_decisions(rows("mine", answers), labels=labels)
    lt.save(first, tmp_path / "out")
    for saved in (tmp_path / "out" / "predictions.csv", first.predictions):
        again = lt.score_decisions(saved, labels=labels)
        pd.testing.assert_frame_equal(again.predictions, first.predictions)

    theirs = tmp_path / "theirs.csv"
    theirs.write_text("system,label,prediction\nmine,-ve,'-ve\n")
    assert not lt.score_decisions(theirs, labels=labels).predictions.valid.any()


def test_a_system_is_tested_against_the_hardest_constant_answer():
    truth = "a" * 20 + "b" * 20
    everything = [
        *rows("stuck", [(label, "A.") for label in truth], id=range(40)),
        *rows("good", zip(truth, "a" * 20 + "b" * 12 + "a" * 8, strict=True), id=range(40)),
    ]
    table = lt.score_decisions(everything).summary.set_index("system")
    assert table["accuracy"].to_dict() == {"stuck": 0.5, "good": 0.8, "constant answer": 0.5}
    assert table.loc["stuck", ["p", "commonest", "commonest_share"]].tolist() == [1, "a", 1]
    # Against "b" it wins 20 and loses 8; against "a" it would be 12 to 0. Holm doubles it.
    assert table["p"]["good"] == pytest.approx(4 * sum(math.comb(28, k) for k in range(9)) / 2**28)


@pytest.mark.parametrize(("signal", "least", "most"), [(4, 0.95, 1), (0, 0.15, 0.35)])
def test_correcting_for_the_prior_uncovers_a_signal_and_invents_none(signal, least, most):
    truth, names = np.arange(200) % 4, np.array(list("abcd"))
    scores = np.random.default_rng(0).normal(size=(200, 4)) - [20, 40, 40, 40]
    scores[np.arange(200), truth] += signal
    chosen = zip(names[truth], names[scores.argmax(1)], strict=True)
    predictions = lt.score_decisions(rows("choice", chosen, id=range(200))).predictions
    label_scores = pd.DataFrame(
        {
            "id": predictions["id"].repeat(4).to_numpy(),
            "label": np.tile(names, 200),
            "log_probability": scores.flatten(),
        }
    )
    table = baselines.summary(predictions, baselines.with_priors(label_scores, per_token=False))
    choice, corrected, _ = table.itertuples()
    assert (choice.accuracy, choice.commonest_share) == (0.25, 1)
    assert choice.label_probability == pytest.approx(np.exp(scores).sum(1).mean())
    assert least <= corrected.accuracy <= most and (corrected.p < 0.05) == bool(signal)


def test_predictions_under_other_column_names():
    theirs = [{"model": "x", "gold": "a", "label": "b"}, {"model": "x", "gold": "b", "label": "b"}]
    columns = {"system": "model", "label": "gold", "prediction": "label"}
    assert lt.score_decisions(theirs, columns=columns).scores["accuracy"].tolist() == [0.5]


@pytest.mark.parametrize(
    ("written", "opening"),
    [
        (["It is hard to say."] * 40, "cannot be compared here, because none of what it writes"),
        (list("AB" * 20), "is not clearly better than generation"),
        (list("BA" * 20), "label) beats generation"),
    ],
)
def test_the_first_finding_is_not_about_the_format(written, opening):
    truth = "ab" * 20
    everything = [
        *rows("choice", zip(truth, truth, strict=True), id=range(40)),
        *rows("generation", zip(truth, written, strict=True), id=range(40)),
    ]
    tables = lt.score_decisions(everything).tables
    first, second, *_ = findings(tables, {"model": "m", "n_examples": 0})
    assert opening in first and "the commonest label (50.0%)" in second
