"""CausalGym's odds (Arora et al. 2024) on Pythia-70M, from lenstap's public interface alone.

python -m benchmarks.causalgym FOLDER

FOLDER holds pairs.jsonl.gz (task, split, first_region, base and src as lists of regions, and each
one's type and label) and the paper's figures in published.csv.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch

import lenstap as lt

# In the other tasks the two prompts differ in length, and the paper's code misaligns them.
TASKS = ("npi_", "filler_gap_")


def mean_differences(model, tokenizer, train, regions):
    """For each block and region, the difference between the two types' mean states."""
    texts = ["".join(base) for base in train.base]
    cache = lt.cache(model, texts, "resid_post", tokenizer=tokenizer, bos=False, batch_size=64)
    first_type = torch.tensor((train.base_type == train.base_type.iloc[0]).to_list())
    directions = {}
    for region in regions:
        upto = tokenizer(["".join(base[: region + 1]) for base in train.base]).input_ids
        for layer in range(model.config.num_hidden_layers):
            states = cache[f"blocks.{layer}.hook_resid_post"].cpu()
            last = states[range(len(train)), [len(ids) - 1 for ids in upto]]
            directions[layer, str(region)] = last[first_type].mean(0) - last[~first_type].mean(0)
    return directions


def odds(model, tokenizer, test, regions, subspace=None):
    """The change in log odds toward the source's label, at each block's best region."""
    base, source = ([dict(enumerate(spans)) for spans in test[side]] for side in ("base", "src"))
    labels = zip(test.base_label, test.src_label, strict=True)
    table = lt.sweep(
        model,
        base,
        source,
        answers=[[tokenizer(label).input_ids[0] for label in pair] for pair in labels],
        site="resid_post",
        direction="noise",
        positions=[str(region) for region in regions],
        subspace=subspace,
        tokenizer=tokenizer,
        bos=False,
    )
    return (-table.effect).groupby(table.layer).max().mean()


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    name = "EleutherAI/pythia-70m"
    model, tokenizer = lt.load_model(name), AutoTokenizer.from_pretrained(name)
    pairs = pd.read_json(folder / "pairs.jsonl.gz", lines=True)
    published = pd.read_csv(folder / "published.csv").query("metric == 'odds'").set_index("task")
    print("| Task | vanilla | published | mean | published |\n|---|---|---|---|---|")
    errors = []
    for task, rows in pairs[pairs.task.str.startswith(TASKS)].groupby("task"):
        train, test = (rows[rows.split == split] for split in ("train", "test"))
        regions = range(rows.first_region.iloc[0], len(rows.base.iloc[0]))
        directions = mean_differences(model, tokenizer, train, regions)
        cells = []
        for method, subspace in (("vanilla", None), ("mean", directions)):
            ours = odds(model, tokenizer, test, regions, subspace)
            cells += [f"{ours:.3f}", f"{published.loc[task, method]:.2f}"]
            errors.append(abs(ours - published.loc[task, method]))
        print(f"| {task} | {' | '.join(cells)} |", flush=True)
    print(f"Largest difference: {max(errors):.3f}")


if __name__ == "__main__":
    main()
