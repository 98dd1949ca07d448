"""The choices and limits of a drift study. Imports no torch, so a command can check them first."""

from dataclasses import dataclass
from numbers import Real

from lenstap.core.errors import InputError, require_choice, require_count
from lenstap.readers.contexts import Contexts

POOLINGS = ("last", "first", "mean")
DETAIL = 512
MAX_PAIRS = 5000
PERMUTATIONS = 999
BASELINE_TOKENS = 8192
MAX_CONTEXTS = 100_000


@dataclass
class Settings:
    """As `lt.drift` describes them, and as its manifest records them."""

    pooling: str
    threshold: float
    baseline_tokens: int
    detail: int
    max_pairs: int
    permutations: int
    seed: int

    def __post_init__(self) -> None:
        require_choice("pooling", self.pooling, POOLINGS)
        if not isinstance(self.threshold, Real) or not -1 <= float(self.threshold) <= 1:
            raise InputError(f"threshold is a cosine, from -1 to 1; got {self.threshold!r}")
        self.threshold = float(self.threshold)
        least = {"baseline_tokens": 2, "detail": 0, "max_pairs": 1, "permutations": 1, "seed": 0}
        for name, bound in least.items():
            require_count(name, getattr(self, name), bound)
            setattr(self, name, int(getattr(self, name)))


def require_within_limit(contexts: Contexts) -> None:
    if len(contexts) > MAX_CONTEXTS:
        raise InputError(
            f"{contexts.name} has {len(contexts):,} contexts, over the limit of {MAX_CONTEXTS:,} "
            "for one drift study; split it by word"
        )
