import pandas as pd
import pytest
from click.testing import CliRunner

import lenstap as lt
from lenstap.cli.main import main
from tests.interventions.planted import planted_contexts, planted_model, planted_tokenizer

PROMPTS = [f"{'w1 ' * (n % 3)}w{n} a light" for n in range(16)]


def arguments(folder, *flags):
    pd.DataFrame(planted_contexts()).to_csv(folder / "in.csv", index=False)
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    files = [str(folder / name) for name in ("in.csv", "prompts.txt")]
    return ["steer", *files, "--model", str(folder / "model"), "--out", str(folder / "out"), *flags]


@pytest.mark.parametrize("scoring", ["--words SaysB,then,", "--regex b"])
def test_steer_writes_the_python_twins_tables(scoring, tmp_path):
    model, tokenizer = planted_model(read=True), planted_tokenizer()
    model.save_pretrained(tmp_path / "model"), tokenizer.save_pretrained(tmp_path / "model")
    flags = "--toward b --state 1 --strength 0.5 --strength 3 --max-new-tokens 4 --memory-mb 1"
    flags += f" --device cpu --read -1 --positions 1: {scoring}"
    said = CliRunner().invoke(main, arguments(tmp_path, *flags.split())).output
    assert said.count("State 1 at strength 3") == 1

    def score(text):
        return text.count("b") / (4 if "words" in scoring else len(text))

    found = lt.directions(model, planted_contexts(), tokenizer=tokenizer)
    options = {"strengths": [0.5, 3], "max_new_tokens": 4, "positions": slice(1, None)}
    options |= {"toward": "b", "score": score, "tokenizer": tokenizer}
    expected = lt.steering_sweep(model, found[1], PROMPTS, **options).curve
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out" / "curve.csv"), expected, atol=1e-4)
    assert expected.score[2] > expected.score[0] == 0
    assert lt.load_direction(tmp_path / "out", 1).state == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--toward b", "one of --words and --regex"),
        ("--toward b --regex (", "not a regular expression"),
        ("--toward b --regex a{99999999999}", "not a regular expression"),
        ("--toward b --words it's", "single words"),
        ("--toward z --words a", "--toward must be one of 'a', 'b'"),
    ],
)
def test_bad_flags_are_reported_before_the_model_loads(flags, cause, tmp_path):
    result = CliRunner().invoke(main, arguments(tmp_path, *flags.split()))
    assert result.exit_code == 2 and cause in result.output
