"""Run `lt.check` on a tiny random model of every architecture, and group those that fare alike.

python -m benchmarks.architectures [MODEL_TYPE ...] > table.md
"""

import argparse
import sys
import warnings

import torch
import transformers

import lenstap as lt
from benchmarks.tiny_architectures import tiny_model
from lenstap.instrument.model.architectures import ENCODERS, architecture_of, causal_architectures
from lenstap.instrument.model.sites import BLOCK_SITES

WORKS = "Can be captured and patched."


def traits(model_type: str, device: str) -> list[str]:
    try:
        architecture_of(transformers.AutoConfig.for_model(model_type))
        model = tiny_model(model_type).to(device)
        with torch.no_grad():
            model(torch.arange(100, 108, device=device)[None], use_cache=False)
        result = lt.check(model)
    except lt.InputError as error:
        return [f"Refused: {error}."]
    except Exception as error:
        return [f"No tiny model runs: {str(error).strip()[:200]!r}"]
    checks = result.checks
    if not result.can_patch:
        return [f"Fails {c.check}: {c.detail}" for c in checks.itertuples() if c.status == "failed"]
    limits = [
        detail for detail in checks.detail[checks.status != "passed"] if "no site" not in detail
    ]
    if lacking := [site for site in BLOCK_SITES if site not in result.manifest["sites"]]:
        limits.append(f"Some or all blocks lack {', '.join(lacking)}.")
    return [WORKS, *(limits or ["Has every site and no limit."])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    model_types = arguments.model_types or sorted([*causal_architectures(), *ENCODERS])
    groups: dict[str, list[str]] = {}
    for model_type in model_types:
        found = traits(model_type, arguments.device)
        print(model_type, *found, file=sys.stderr, flush=True)
        for trait in found:
            groups.setdefault(trait, []).append(f"`{model_type}`")
    print(f"| Finding | Of {len(model_types)} | Model types |\n|---|---|---|")
    for trait, members in sorted(groups.items(), key=lambda group: -len(group[1])):
        print(f"| {trait} | {len(members)} | {', '.join(members)} |")


if __name__ == "__main__":
    main()
