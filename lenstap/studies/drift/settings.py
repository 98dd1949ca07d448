"""The choices and limits of a drift study. Imports no torch, so a command can check them first."""

from lenstap.core.errors import InputError
from lenstap.readers.contexts import Contexts

POOLINGS = ("last", "first", "mean")
DETAIL = 512
MAX_PAIRS = 5000
PERMUTATIONS = 999
BASELINE_TOKENS = 8192
MAX_CONTEXTS = 100_000


def require_within_limit(contexts: Contexts) -> None:
    if len(contexts) > MAX_CONTEXTS:
        raise InputError(
            f"{contexts.name} has {len(contexts):,} contexts, over the limit of {MAX_CONTEXTS:,} "
            "for one drift study; split it by word"
        )
