"""Makes a release's archive. It shows what each holds, and must run on that release's commit:

cp -r tests/released CHECKOUT/tests && cd CHECKOUT && python -m tests.released.make COMMIT
"""

import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import lenstap as lt
from tests.models import save_tiny
from tests.released import interface, program, second_program


def run_programs(release, model, tokenizer, folder):
    """Every table by name, and the results that some of them are from."""
    tables = program.watching(model, tokenizer, folder) | program.on_tensors(folder)
    if release == "d51bf34":
        tables |= program.patching(model, tokenizer)
        results = program.studies(model, tokenizer, folder)
    else:
        results = second_program.studies(model, tokenizer, folder)
        tables |= second_program.by_hand(model) | second_program.storing_sites(model, folder)
        tables |= second_program.steering(model, results["causal"].direction(1))
    for name, result in results.items():
        tables |= {f"{name}.{key}": table for key, table in result.tables.items()}
    return tables, results


def make(folder, release):
    save_tiny(folder / "model", hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
    model, tokenizer = lt.load_model("model"), AutoTokenizer.from_pretrained("model")
    tables, results = run_programs(release, model, tokenizer, folder)
    for name, result in results.items():
        lt.save(result, folder / "results" / name)
    (folder / "tables").mkdir()
    for name, table in tables.items():
        table.to_parquet(folder / "tables" / f"{name}.parquet")

    probes = program.every_probe(program.baseline_of(model), tokenizer)
    program.run_steps(model, probes.values(), [0, 1])
    (folder / "probes.pickle").write_bytes(pickle.dumps(probes))
    for name, probe in probes.items():
        np.savez(folder / f"{name}.npz", **probe.state_dict())
    described = {"signatures": interface.signatures(), "flags": interface.flags()}
    (folder / "interface.json").write_text(json.dumps(described))
    # Redrawing makes these again.
    for drawn in (*folder.rglob("*.png"), *folder.rglob("report.html")):
        drawn.unlink()


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make(Path(), archive.name)
        shutil.make_archive(str(archive), "zip", scratch)
