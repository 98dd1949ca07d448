"""Which model a result came from: its fingerprint, its hub commit and the manifest."""

import hashlib
import platform
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

from lenstap.core.identity import add_tensor
from lenstap.core.result import digest
from lenstap.core.units import dtype_name
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.lockstep import together
from lenstap.instrument.model.weights import stored_tensors

_LIBRARIES = ("lenstap", "torch", "transformers", "transformer-lens")
_SCHEME = "whole "
_SAMPLED = 1024
#: Settings that say where a model is from or how it is run, and not what it computes.
_INCIDENTAL = (
    "architectures",
    "transformers_version",
    "dtype",
    "use_cache",
    "name_or_path",
    "distributed_config",
)

_commits: WeakKeyDictionary[nn.Module, tuple[str, str]] = WeakKeyDictionary()
_open_edits: WeakKeyDictionary[nn.Module, list[list[object]]] = WeakKeyDictionary()


def fingerprint(anatomy: Anatomy, like: str | None = None) -> str:
    """Equal for models that compute the same, under any name and on any device.

    It covers every weight, the settings, the adapters that are on and the patches that are open,
    but not hooks of the user's own. `like` is a stored fingerprint to be compared with: runs of
    format 1 hold a sample of the weights, and then so does the answer.
    """
    edits = _open_edits.get(anatomy.model, [])
    adapters = _adapters(anatomy.model)
    if like and not like.startswith(_SCHEME) and not edits and all(on for on, *_ in adapters):
        return f"{anatomy.dtype} {_sample(anatomy.model)}"
    total = xxhash.xxh3_128()
    _add(total, _settings(anatomy.config))
    with together(anatomy.outermost):
        for tensor in stored_tensors(anatomy.model):
            _add(total, tensor)
    _add(total, [adapters, edits])
    return f"{_SCHEME}{anatomy.dtype} {total.hexdigest()[:16]}"


@contextmanager
def altering(anatomy: Anatomy, *description: object) -> Iterator[None]:
    """Count the model as another one inside the block, where hooks change what it computes.

    Tensors and plain values count by what they hold. Nothing says what a function would do, so
    with one the model has no fingerprint twice.
    """
    edit = list(description)
    edits = _open_edits.setdefault(anatomy.model, [])
    edits.append(edit)
    try:
        yield
    finally:
        edits[:] = [other for other in edits if other is not edit]


def is_altered(anatomy: Anatomy) -> bool:
    """Whether a block of `altering` is open."""
    return bool(_open_edits.get(anatomy.model))


def note_revision(model: nn.Module, name: str, revision: str | None) -> None:
    """Call this just after loading, while the hub's cache still says what `revision` meant."""
    from huggingface_hub import try_to_load_from_cache

    if not Path(name).is_dir():
        files = ("adapter_config.json", "config.json")
        cached = (try_to_load_from_cache(name, file, revision=revision) for file in files)
        found = next((Path(path).parent.name for path in cached if isinstance(path, str)), None)
        if commit := found or revision:
            _commits[model] = commit, _sample(model)


def revision_of(model: nn.Module) -> str | None:
    """The hub commit, unless the weights have changed since they were loaded."""
    commit, loaded = _commits.get(model, (None, None))
    # A sample sees training, and costs each study nothing. A whole hash would cost seconds.
    return commit if commit and _sample(model) == loaded else None


def make_manifest(anatomy: Anatomy | None, inputs: object, **settings: Any) -> dict[str, Any]:
    """`inputs` is hashed, and `settings` (seed and bos among them) are recorded as they are."""
    model = {}
    if anatomy is not None:
        model = {
            "model": anatomy.name,
            "revision": revision_of(anatomy.model),
            "n_layers": anatomy.n_layers,
            "dtype": dtype_name(anatomy.dtype),
            "device": str(anatomy.device),
        }
    versions = {"python": platform.python_version()} | {n: _version(n) for n in _LIBRARIES}
    return {**model, "seed": None, **settings, "input_hash": digest(inputs), "versions": versions}


def _add(total: Any, value: Any) -> None:
    if isinstance(value, Tensor):
        add_tensor(total, value)
    elif isinstance(value, list | tuple):
        total.update(f"[{len(value)}".encode())
        for item in value:
            _add(total, item)
    elif isinstance(value, dict):
        _add(total, sorted(value.items(), key=lambda item: str(item[0])))
    elif callable(value):
        total.update(uuid.uuid4().bytes)
    elif hasattr(value, "__dataclass_fields__"):  # A repr would abridge the tensors inside.
        _add(total, [getattr(value, name) for name in value.__dataclass_fields__])
    else:
        total.update(f"{value.tolist() if hasattr(value, 'tolist') else value!r};".encode())


def _sample(model: nn.Module) -> str:
    """Of about a thousand evenly spaced values from every plain parameter."""
    plain = (p for p in model.parameters() if not hasattr(p, "__tensor_flatten__"))
    flats = (p.detach().flatten() for p in plain if not p.is_meta)
    # An odd stride, so that the sample does not keep to one column.
    samples = [flat[:: len(flat) // _SAMPLED | 1].float() for flat in flats]
    joined = torch.cat([sample.to(samples[0].device) for sample in samples] or [torch.zeros(0)])
    return hashlib.sha256(joined.cpu().numpy().tobytes()).hexdigest()[:16]


def _adapters(model: nn.Module) -> list[tuple[bool, list[str], Any]]:
    """For each of PEFT's layers: whether it is on, with which adapters, and how strongly."""
    layers: list[Any] = [m for m in model.modules() if hasattr(type(m), "adapter_layer_names")]
    return [
        (not layer.disable_adapters, list(layer.active_adapters), getattr(layer, "scaling", None))
        for layer in layers
    ]


def _settings(config: Any) -> dict[str, Any]:
    """Those that differ from the defaults, so that an upgrade that adds one changes nothing."""
    defaults = {}
    with suppress(Exception):  # Some configs cannot be built without arguments.
        defaults = type(config)().to_dict()
    return {
        name: value
        for name, value in config.to_dict().items()
        if not name.startswith("_") and name not in _INCIDENTAL and value != defaults.get(name)
    }


@cache
def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "unknown"
