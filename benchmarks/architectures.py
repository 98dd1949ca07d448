"""Run `lt.check` on a tiny random model of every causal architecture that TransformerLens knows.

python -m benchmarks.architectures [MODEL_TYPE ...] > table.md
"""

import argparse
import warnings
from collections import Counter

import torch
import transformers

import lenstap as lt
from benchmarks.tiny_architectures import tiny_model
from lenstap.instrument.model.architectures import architecture_of, causal_architectures

COLUMNS = ("Model type", "Capture", "Patch", "Fast replay", "Sublayers", "Limit or reason")


def row(model_type: str, device: str) -> tuple[str, ...]:
    try:
        architecture_of(transformers.AutoConfig.for_model(model_type))
        model = tiny_model(model_type).to(device)
        with torch.no_grad():
            model(torch.arange(100, 108, device=device)[None], use_cache=False)
        result = lt.check(model)
    except lt.InputError as error:
        return (*["no"] * 4, f"Refused: {error}.")
    except Exception as error:
        return (*["not tried"] * 4, f"No tiny model runs: {str(error).strip()[:200]!r}")
    checks = result.checks.set_index("check")
    able = (result.can_capture, result.can_patch)
    extras = (
        result.can_patch and checks.status[c] == "passed" for c in ("fast_replay", "sublayers")
    )
    failed, limited = (checks.detail[checks.status == s].tolist() for s in ("failed", "limited"))
    return (*("yes" if can else "no" for can in (*able, *extras)), " ".join(failed[:1] or limited))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    model_types, counts = arguments.model_types or sorted(causal_architectures()), Counter[str]()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for model_type in model_types:
        cells = row(model_type, arguments.device)
        counts.update(name for name, cell in zip(COLUMNS[1:], cells, strict=True) if cell == "yes")
        print(f"| `{model_type}` | {' | '.join(cells)} |", flush=True)
    print(f"\nOf {len(model_types)}: " + ", ".join(f"{n} {name}" for name, n in counts.items()))


if __name__ == "__main__":
    main()
