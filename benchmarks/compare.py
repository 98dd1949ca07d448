"""Peak memory of `lt.compare` on some text, and on ten times as much.

python -m benchmarks.compare TEXT_FILE [--tokens 4096]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

import lenstap as lt
from benchmarks.resident import peak_resident
from benchmarks.timing import hardware


def peak(name: str, file: str, tokens: int) -> tuple[int, int]:
    base, other = lt.load_model(name, device="cpu"), lt.load_model(name, device="cpu")
    with torch.no_grad():
        for parameter in other.parameters():
            parameter += 1e-3 * torch.randn_like(parameter)
    results = []
    most = peak_resident(lambda: results.append(lt.compare(base, other, file, max_tokens=tokens)))
    return int(results[0].similarity.n[0]), most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--tokens", type=int, default=4096)
    given = parser.parse_args()
    print(hardware())
    for tokens in (given.tokens, 10 * given.tokens):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            read, most = fresh.submit(peak, given.model, given.file, tokens).result()
        print(f"{read:,} tokens: peak {most / 2**20:,.0f} MiB, with both models")


if __name__ == "__main__":
    main()
