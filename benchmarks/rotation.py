"""Is identity lost, or only turned? The rotation test on trained and untrained models.

    python -m benchmarks.rotation valid.txt --model openai-community/gpt2

The numbers are those of `lenstap corpus --rotation`, without its other measures.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

import lenstap as lt
from lenstap.instrument.text.loading import tokenizer_for
from lenstap.interventions.engine.execution import Execution
from lenstap.studies.corpus.rotation import Rotation
from lenstap.studies.corpus.study import Feeder
from lenstap.studies.sources import LiveSource


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", required=True)
    parser.add_argument("--states", type=int, nargs="+")
    parser.add_argument("--max-tokens", type=int, default=12_000)
    parser.add_argument("--no-control", action="store_true", help="leave out untrained weights")
    args = parser.parse_args()
    model, texts = lt.load_model(args.model), lt.read_corpus(args.file)
    tokenizer, cutting = tokenizer_for(model), {"max_tokens": args.max_tokens}
    for weights in ("trained",) if args.no_control else ("trained", "untrained"):
        if weights == "untrained":
            torch.manual_seed(0)
            fresh = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
            model = fresh.to(model.device)
        source = LiveSource.of(model, texts, tokenizer, length=None, bos=None, **cutting)
        rotation = Rotation(source, memory_mb=None, seed=0)
        rotation.groups = [tuple(args.states)] if args.states else rotation.groups
        table = rotation.table(Feeder(Execution()).fill).drop(columns="site")
        print(f"{args.model}, {weights}\n{table.round(3).to_string(index=False)}", flush=True)


if __name__ == "__main__":
    main()
