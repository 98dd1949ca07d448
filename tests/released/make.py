"""Makes d51bf34.zip. It is kept to show what the archive holds, and must run on that commit:

cp -r tests/released CHECKOUT/tests && cd CHECKOUT && python -m tests.released.make
"""

import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import lenstap as lt
from tests.models import save_tiny
from tests.released import interface, program


def make(folder):
    save_tiny(folder / "model", hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
    model, tokenizer = lt.load_model("model"), AutoTokenizer.from_pretrained("model")
    tables = program.watching(model, tokenizer, folder) | program.on_tensors(folder)
    tables |= program.patching(model, tokenizer)
    for name, result in program.studies(model, tokenizer, folder).items():
        lt.save(result, folder / "results" / name)
        tables |= {f"{name}.{key}": table for key, table in result.tables.items()}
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
    archive = Path(__file__).resolve().with_name("d51bf34")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make(Path())
        shutil.make_archive(str(archive), "zip", scratch)
