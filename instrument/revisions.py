"""Which hub commit a model came from. transformers keeps no record, so only ours are known."""

from pathlib import Path
from weakref import WeakKeyDictionary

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
