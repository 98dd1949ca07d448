"""Exact edges against TransformerLens, and whole circuits on files of prompt pairs.

python -m benchmarks.circuits edges [--device cuda] [--random-weights]
python -m benchmarks.circuits circuit PAIRS.csv [--metric prob_diff] [--heads heads.json] [--swap]
python -m benchmarks.circuits mib PAIRS.csv --against CIRCUIT.json [--corrupt COLUMN]
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy.integrate import trapezoid
from torch import Tensor
from transformer_lens.patching import get_act_patch_direct_path

import lenstap as lt
from benchmarks.patching.grids import ioi
from benchmarks.patching.setting import Setting
from benchmarks.resident import peak_resident
from benchmarks.timing import hardware, timed
from lenstap.readers.prompt_pairs import read_prompt_pairs

_MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
_SEARCHED_ROWS = 256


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


def circuit(model: Any, given: Any) -> None:
    clean, corrupt, answers = _read(given)
    find = partial(lt.circuit, model, clean, corrupt, **_options(given))
    search = {"method": given.method, "steps": given.steps, "leaders": given.leaders}
    runs, started = [], time.process_time()
    peak = peak_resident(lambda: runs.append(timed(lambda: find(answers=answers, **search))))
    (seconds, result), cpu = runs[0], time.process_time() - started
    print(f"{len(clean)} pairs: {seconds:.0f} s, {cpu:.0f} s of CPU, peak {peak / 1e9:.2f} GB")
    table = result.faithfulness.copy()
    if given.heads:
        roles = json.loads(given.heads.read_text()).values()
        known = pd.Series([f"a{head.replace('.', '.h')}" for role in roles for head in role])
        held = (result.edges.sender[result.edges["size"] <= size] for size in table["size"])
        table[f"of_{len(known)}_known"] = [known.isin(senders).sum() for senders in held]
    _show(table)
    if given.out:
        lt.save(result, given.out, overwrite=True)
    if given.swap:
        swapped = find(answers=[pair[::-1] for pair in answers], **search)
        both = result.edges.merge(swapped.edges, on=["sender", "receiver", "size"])
        print(f"Answers swapped: {len(both)} of {len(result.edges)} edges and their sizes agree")


def mib(model: Any, given: Any) -> None:
    """Our ranking and another's file, on the same held-out pairs, scored as MIB scores them."""
    clean, corrupt, answers = _read(given)

    def on(rows: slice, **settings: Any) -> Any:
        prompts = clean[rows], corrupt[rows]
        return lt.circuit(model, *prompts, answers=answers[rows], **_options(given), **settings)

    # Half of these rows choose, as many as in a default call.
    ours = on(slice(_SEARCHED_ROWS), sizes=[32], steps=given.steps)
    sizes = [int(share * ours.manifest["model_edges"]) for share in _MIB_SHARES]
    for name, edges in {"lenstap": ours, given.against.name: given.against}.items():
        table = on(slice(_SEARCHED_ROWS, None), edges=edges, sizes=sizes).faithfulness
        distance = trapezoid((1 - table.faithfulness).abs(), _MIB_SHARES)
        print(f"{name}: CMD {distance:.5f} on {len(clean) - _SEARCHED_ROWS} held-out pairs")
        _show(table)


def _read(given: Any) -> tuple[list[Any], ...]:
    columns = {"corrupt": given.corrupt} if given.corrupt else None
    pairs = read_prompt_pairs(given.file, columns=columns)[0][: given.rows]
    return tuple(map(list, zip(*((p.clean, p.corrupt, p.answers) for p in pairs), strict=True)))


def _options(given: Any) -> dict[str, Any]:
    return {"metric": given.metric, "bos": True, "checkpoint": given.checkpoint}


def _show(table: pd.DataFrame) -> None:
    print(table.to_string(index=False, float_format="{:.3f}".format), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("edges", "circuit", "mib"))
    parser.add_argument("file", nargs="?", help="prompt pairs, for circuit and mib")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--layers", type=int, default=12, help="with --random-weights")
    parser.add_argument("--metric", default="logit_diff")
    parser.add_argument("--rows", type=int, help="only the file's first rows")
    parser.add_argument("--corrupt", help="the file's column of corrupt prompts")
    parser.add_argument("--method", choices=("learned", "exact"))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--swap", action="store_true", help="search again with swapped answers")
    parser.add_argument("--against", type=Path, help="a circuit's JSON file, for mib")
    parser.add_argument("--leaders", type=int, help="0 chooses by EAP-IG alone")
    parser.add_argument("--heads", type=Path, help='known heads, as {"role": ["9.9", ...]}')
    parser.add_argument("--out", help="a folder for the results")
    parser.add_argument("--checkpoint", help="a folder from which to resume")
    given = parser.parse_args()
    if given.part != "edges" and not given.file:
        parser.error(f"{given.part} needs a file of prompt pairs")
    if given.part == "mib" and not given.against:
        parser.error("mib needs --against")
    print(hardware(given.device))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        name = Setting.save_random(folder, given.layers) if given.random_weights else None
        setting = Setting(name or "openai-community/gpt2", given.device, 1)
        if given.part == "edges":
            edges(setting)
        else:
            {"circuit": circuit, "mib": mib}[given.part](setting.plain, given)


if __name__ == "__main__":
    main()
