"""`lt.drift` on BERT, against the figures that others published.

python -m benchmarks.encoders --raw-c raw-c.csv --distances bert-base-uncased.csv --words crane/
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import lenstap as lt

BERT = "google-bert/bert-base-uncased"
_AS_PUBLISHED: dict[str, Any] = {"pooling": "mean", "detail": 0, "baseline_tokens": 2}


def distance_errors(model: Any, raw_c: Path, published: Path) -> tuple["pd.Series[float]", float]:
    """How far each pair's cosine distance at each layer is from Trott's, and the best Spearman."""
    result = lt.drift(model, raw_c, permutations=1, **_AS_PUBLISHED)
    text = result.summary.set_index("id")["text"]
    ours = result.context.assign(
        sentence1=result.context["id_a"].map(text), sentence2=result.context["id_b"].map(text)
    )
    both = ours.merge(
        pd.read_csv(published).rename(columns={"Layer": "state"}),
        on=["sentence1", "sentence2", "state"],
    )
    return (1 - both["context"] - both["Distance"]).abs(), result.tables["relatedness"][
        "spearman"
    ].max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--raw-c", type=Path, help="RAW-C's raw-c.csv")
    parser.add_argument("--distances", type=Path, help="its author's distances by layer")
    parser.add_argument("--words", type=Path, nargs="*", default=[], help="CoarseWSD-20 folders")
    arguments, model = parser.parse_args(), lt.load_model(BERT)
    if arguments.raw_c:
        errors, spearman = distance_errors(model, arguments.raw_c, arguments.distances)
        print(f"RAW-C: {len(errors)} distances within {errors.max():.1e}; Spearman {spearman:.3f}")
    for folder in arguments.words:
        result = lt.drift(model, folder, permutations=1, max_pairs=1, **_AS_PUBLISHED)
        last = result.tables["neighbour_accuracy"].iloc[-1]
        print(f"{folder.name}: accuracy {last['four_state_accuracy']:.6f} on {last['n']} texts")


if __name__ == "__main__":
    main()
