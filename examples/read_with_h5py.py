"""Read a stored run without lenstap or torch. Run training_loop.py first, or name a run.

python examples/read_with_h5py.py [RUN]
"""

import sys
from pathlib import Path

import h5py
import numpy as np

run = Path(sys.argv[1] if len(sys.argv) > 1 else "out/training/run")
with h5py.File(run / "index.h5") as file:
    tokens = file["tokens"][:]  # One record for each row of every state.
    later = tokens["position"] > 0  # The first token is an attention sink, with a huge norm.
    for state in sorted(file["states"], key=int):
        hidden = file["states"][state][:]
        norm = np.linalg.norm(hidden[later], axis=1).mean()
        print(f"state {state}: {hidden.shape}, mean norm {norm:.2f}")
