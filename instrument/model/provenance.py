"""Which model a result came from: its hub commit, its weights and the manifest."""

import hashlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lenstap.core.result import digest
from lenstap.instrument.model.anatomy import Anatomy

_LIBRARIES = ("lenstap", "torch", "transformers", "transformer-lens")
_SAMPLED = 1024

_revisions: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def note_revision(model: object, name: str, revision: str | None) -> None:
    """Call this just after loading, while the hub's cache still says what `revision` meant."""
    from huggingface_hub import try_to_load_from_cache

    if not Path(name).is_dir():
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if commit := (Path(config).parent.name if isinstance(config, str) else revision):
            _revisions[model] = commit


def revision_of(model: object) -> str | None:
    return _revisions.get(model)


def weights_fingerprint(anatomy: Anatomy) -> str:
    """From an even sample of every parameter, so it is the same under any name and device."""
    total = hashlib.sha256()
    for parameter in anatomy.model.parameters():
        if not parameter.is_meta:
            flat = parameter.detach().flatten()
            # An odd stride, so that the sample does not keep to one column.
            total.update(flat[:: len(flat) // _SAMPLED | 1].float().cpu().numpy().tobytes())
    return f"{anatomy.dtype} {total.hexdigest()[:16]}"


def make_manifest(anatomy: Anatomy | None, inputs: object, **settings: Any) -> dict[str, Any]:
    """`inputs` is hashed, and `settings` (seed and bos among them) are recorded as they are."""
    model = {}
    if anatomy is not None:
        model = {
            "model": anatomy.name,
            "revision": revision_of(anatomy.model),
            "n_layers": anatomy.n_layers,
            "dtype": str(anatomy.dtype).removeprefix("torch."),
            "device": str(anatomy.device),
        }
    versions = {"python": platform.python_version()} | {n: _version(n) for n in _LIBRARIES}
    return {**model, "seed": None, **settings, "input_hash": digest(inputs), "versions": versions}


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "unknown"
