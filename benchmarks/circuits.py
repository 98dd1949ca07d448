"""Exact edges against TransformerLens, and whole circuits on files of prompt pairs.

python -m benchmarks.circuits edges [--device cuda] [--random-weights]
python -m benchmarks.circuits circuit PAIRS.csv [--metric prob_diff] [--heads heads.json]
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from transformer_lens.patching import get_act_patch_direct_path

import lenstap as lt
from benchmarks.patching.grids import ioi
from benchmarks.patching.setting import Setting
from benchmarks.resident import peak_resident
from benchmarks.timing import hardware, timed
from lenstap.readers.prompt_pairs import read_prompt_pairs


def edges(setting: Setting) -> None:
    """TransformerLens takes a whole forward for any edge, so it runs a sample of them."""
    clean, corrupt, answers = ioi(setting)
    bridge, layers = setting.bridge, setting.plain.config.n_layer
    ours = partial(lt.edges, setting.plain, clean, corrupt, answers=answers)
    heads = [f"a{layer}.h{head}" for layer in range(layers) for head in range(12)]

    def difference(logits: Tensor) -> Tensor:
        return -logits[:, -1].gather(1, answers).diff().mean()

    (_, source), (logits, target) = map(bridge.run_with_cache, (clean, corrupt))
    layer = max(layers - 4, 0)
    direct_path = partial(get_act_patch_direct_path, bridge, corrupt, source, target, difference)
    seconds, paths = timed(lambda: [direct_path(layer, 6, kind, False) for kind in "qkv"])
    expected = (torch.stack(paths, 1)[layer + 1 :].flatten() - difference(logits)).cpu()
    theirs = seconds / len(expected)
    print(f"TransformerLens: {theirs:.3f} s an edge, on {len(expected)} edges from a{layer}.h6")
    table = ours(senders=[f"a{layer}.h6"], receivers=heads)
    print(f"Largest difference: {(table.effect - expected.numpy()).abs().max():.1e}")
    # One head of each block sends as a head does on average, so these stand for all edges.
    for senders in ([f"a{layer}.h6"], heads[6::12]):
        seconds, table = timed(partial(ours, senders=senders, receivers=heads))
        each = seconds / len(table)
        print(f"lenstap: {each:.4f} s an edge, {theirs / each:.1f}×, on {len(table)} edges")


def circuit(setting: Setting, given: Any) -> None:
    pairs = read_prompt_pairs(given.file)[0][: given.rows]
    clean, corrupt = [pair.clean for pair in pairs], [pair.corrupt for pair in pairs]
    options = {"metric": given.metric, "bos": True, "leaders": given.leaders}
    options["checkpoint"] = given.checkpoint
    find = partial(lt.circuit, answers=[pair.answers for pair in pairs], **options)
    runs = []
    peak = peak_resident(lambda: runs.append(timed(lambda: find(setting.plain, clean, corrupt))))
    seconds, result = runs[0]
    print(f"{len(pairs)} pairs: {seconds:.0f} s, peak {peak / 1e9:.2f} GB with the model")
    table = result.faithfulness
    if given.heads:
        roles = json.loads(given.heads.read_text()).values()
        known = pd.Series([f"a{head.replace('.', '.h')}" for role in roles for head in role])
        held = (result.edges.sender[result.edges["size"] <= size] for size in table["size"])
        table[["heads", f"of_{len(known)}_known"]] = [
            (senders[senders.str[0] == "a"].nunique(), known.isin(senders).sum())
            for senders in held
        ]
    print(table.to_string(index=False, float_format="{:.3f}".format))
    if given.out:
        lt.save(result, given.out, overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("edges", "circuit"))
    parser.add_argument("file", nargs="?", help="prompt pairs, for circuit")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--layers", type=int, default=12, help="with --random-weights")
    parser.add_argument("--metric", default="logit_diff")
    parser.add_argument("--rows", type=int, help="only the file's first rows")
    parser.add_argument("--leaders", type=int, help="0 chooses by EAP-IG alone")
    parser.add_argument("--heads", type=Path, help='known heads, as {"role": ["9.9", ...]}')
    parser.add_argument("--out", help="a folder for the results")
    parser.add_argument("--checkpoint", help="a folder from which to resume")
    given = parser.parse_args()
    if given.part == "circuit" and not given.file:
        parser.error("circuit needs a file of prompt pairs")
    print(hardware(given.device))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        name = Setting.save_random(folder, given.layers) if given.random_weights else None
        setting = Setting(name or "openai-community/gpt2", given.device, 1)
        edges(setting) if given.part == "edges" else circuit(setting, given)


if __name__ == "__main__":
    main()
