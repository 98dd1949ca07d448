"""Watch a language model's residual stream, and test what drives its logits.

import lenstap as lt

identity = lt.Identity()
with lt.watch(model, lt.Capture("runs/a"), identity):
    trainer.train()
identity.compute()
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names resolve on first use, so that the command line starts without importing torch.
_HOMES = {
    "Anisotropy": "probes.anisotropy",
    "Batch": "instrument.observer",
    "Cache": "instrument.hooks.cache",
    "Capture": "instrument.store.capture",
    "CaptureResult": "studies.capture",
    "CausalResult": "studies.causal.result",
    "CheckResult": "studies.check.study",
    "CircuitResult": "interventions.circuits.circuit",
    "CompareResult": "studies.compare.study",
    "Context": "probes.context",
    "Corpus": "readers.corpus",
    "CorpusResult": "studies.corpus.result",
    "DamagedRunError": "instrument.store.format",
    "Decisions": "studies.decisions.scoring",
    "Direction": "interventions.causal.direction",
    "DirectionsResult": "studies.steering.directions",
    "DriftResult": "studies.drift.study",
    "DriftTracker": "studies.tracking",
    "EdgesResult": "interventions.circuits.edges",
    "ExplainableVariance": "probes.explainable_variance",
    "Grouped": "probes.splitting",
    "HalfLife": "probes.half_life",
    "Identity": "probes.identity",
    "InputError": "core.errors",
    "IntraSentence": "probes.intra_sentence",
    "LenstapError": "core.errors",
    "LenstapWarning": "core.errors",
    "LookResult": "studies.look.study",
    "Memory": "instrument.memory.profile",
    "MemoryResult": "instrument.memory.profile",
    "Moments": "probes.baseline",
    "NamedSite": "instrument.observer",
    "NextTokens": "probes.next_tokens",
    "Norms": "probes.norms",
    "Projection": "probes.projection",
    "Observer": "instrument.observer",
    "Probe": "probes.probe",
    "Result": "core.result",
    "RogueDimensions": "probes.anisotropy",
    "Run": "instrument.store.run",
    "SelfSimilarity": "probes.context",
    "Separation": "probes.senses",
    "Source": "instrument.observer",
    "SteeringResult": "studies.steering.sweep",
    "SweepResult": "interventions.sweeps.sweep",
    "Tokens": "probes.tokens",
    "Watch": "instrument.watch.watch",
    "Windowed": "probes.splitting",
    "WithoutSinks": "probes.splitting",
    "WordInContext": "instrument.text.words",
    "adapt": "instrument.model.adapting",
    "cache": "instrument.hooks.cache",
    "capture_corpus": "studies.capture",
    "causal": "studies.causal.study",
    "causal_trace": "interventions.sweeps.tracing",
    "check": "studies.check.study",
    "circuit": "interventions.circuits.circuit",
    "compare": "studies.compare.study",
    "compare_models": "studies.drift.comparison",
    "corpus": "studies.corpus.study",
    "decide": "studies.decisions.experiment",
    "directions": "studies.steering.directions",
    "drift": "studies.drift.study",
    "edges": "interventions.circuits.edges",
    "erase": "interventions.causal.direction",
    "estimate_memory": "instrument.memory.estimate",
    "features": "instrument.model.features",
    "hook_points": "interventions.patch",
    "load": "instrument.store.run",
    "load_direction": "report.directions",
    "load_model": "instrument.model.loading",
    "look": "studies.look.study",
    "patch": "interventions.patch",
    "read_contexts": "studies.builtin",
    "read_corpus": "readers.corpus",
    "read_prompt_pairs": "readers.prompt_pairs",
    "save": "report.saving",
    "score_decisions": "studies.decisions.scoring",
    "show": "report.notebook",
    "steer": "interventions.causal.direction",
    "steering_sweep": "studies.steering.sweep",
    "sweep": "interventions.sweeps.sweep",
    "watch": "instrument.watch.watch",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from lenstap.core.errors import InputError as InputError
    from lenstap.core.errors import LenstapError as LenstapError
    from lenstap.core.errors import LenstapWarning as LenstapWarning
    from lenstap.core.result import Result as Result
    from lenstap.instrument.hooks.cache import Cache as Cache
    from lenstap.instrument.hooks.cache import cache as cache
    from lenstap.instrument.memory.estimate import estimate_memory as estimate_memory
    from lenstap.instrument.memory.profile import Memory as Memory
    from lenstap.instrument.memory.profile import MemoryResult as MemoryResult
    from lenstap.instrument.model.adapting import adapt as adapt
    from lenstap.instrument.model.features import features as features
    from lenstap.instrument.model.loading import load_model as load_model
    from lenstap.instrument.observer import Batch as Batch
    from lenstap.instrument.observer import NamedSite as NamedSite
    from lenstap.instrument.observer import Observer as Observer
    from lenstap.instrument.observer import Source as Source
    from lenstap.instrument.store.capture import Capture as Capture
    from lenstap.instrument.store.format import DamagedRunError as DamagedRunError
    from lenstap.instrument.store.run import Run as Run
    from lenstap.instrument.store.run import load as load
    from lenstap.instrument.text.words import WordInContext as WordInContext
    from lenstap.instrument.watch.watch import Watch as Watch
    from lenstap.instrument.watch.watch import watch as watch
    from lenstap.interventions.causal.direction import Direction as Direction
    from lenstap.interventions.causal.direction import erase as erase
    from lenstap.interventions.causal.direction import steer as steer
    from lenstap.interventions.circuits.circuit import CircuitResult as CircuitResult
    from lenstap.interventions.circuits.circuit import circuit as circuit
    from lenstap.interventions.circuits.edges import EdgesResult as EdgesResult
    from lenstap.interventions.circuits.edges import edges as edges
    from lenstap.interventions.patch import hook_points as hook_points
    from lenstap.interventions.patch import patch as patch
    from lenstap.interventions.sweeps.sweep import SweepResult as SweepResult
    from lenstap.interventions.sweeps.sweep import sweep as sweep
    from lenstap.interventions.sweeps.tracing import causal_trace as causal_trace
    from lenstap.probes.anisotropy import Anisotropy as Anisotropy
    from lenstap.probes.anisotropy import RogueDimensions as RogueDimensions
    from lenstap.probes.baseline import Moments as Moments
    from lenstap.probes.context import Context as Context
    from lenstap.probes.context import SelfSimilarity as SelfSimilarity
    from lenstap.probes.explainable_variance import ExplainableVariance as ExplainableVariance
    from lenstap.probes.half_life import HalfLife as HalfLife
    from lenstap.probes.identity import Identity as Identity
    from lenstap.probes.intra_sentence import IntraSentence as IntraSentence
    from lenstap.probes.next_tokens import NextTokens as NextTokens
    from lenstap.probes.norms import Norms as Norms
    from lenstap.probes.probe import Probe as Probe
    from lenstap.probes.projection import Projection as Projection
    from lenstap.probes.senses import Separation as Separation
    from lenstap.probes.splitting import Grouped as Grouped
    from lenstap.probes.splitting import Windowed as Windowed
    from lenstap.probes.splitting import WithoutSinks as WithoutSinks
    from lenstap.probes.tokens import Tokens as Tokens
    from lenstap.readers.corpus import Corpus as Corpus
    from lenstap.readers.corpus import read_corpus as read_corpus
    from lenstap.readers.prompt_pairs import read_prompt_pairs as read_prompt_pairs
    from lenstap.report.directions import load_direction as load_direction
    from lenstap.report.notebook import show as show
    from lenstap.report.saving import save as save
    from lenstap.studies.builtin import read_contexts as read_contexts
    from lenstap.studies.capture import CaptureResult as CaptureResult
    from lenstap.studies.capture import capture_corpus as capture_corpus
    from lenstap.studies.causal.result import CausalResult as CausalResult
    from lenstap.studies.causal.study import causal as causal
    from lenstap.studies.check.study import CheckResult as CheckResult
    from lenstap.studies.check.study import check as check
    from lenstap.studies.compare.study import CompareResult as CompareResult
    from lenstap.studies.compare.study import compare as compare
    from lenstap.studies.corpus.result import CorpusResult as CorpusResult
    from lenstap.studies.corpus.study import corpus as corpus
    from lenstap.studies.decisions.experiment import decide as decide
    from lenstap.studies.decisions.scoring import Decisions as Decisions
    from lenstap.studies.decisions.scoring import score_decisions as score_decisions
    from lenstap.studies.drift.comparison import compare_models as compare_models
    from lenstap.studies.drift.study import DriftResult as DriftResult
    from lenstap.studies.drift.study import drift as drift
    from lenstap.studies.look.study import LookResult as LookResult
    from lenstap.studies.look.study import look as look
    from lenstap.studies.steering.directions import DirectionsResult as DirectionsResult
    from lenstap.studies.steering.directions import directions as directions
    from lenstap.studies.steering.sweep import SteeringResult as SteeringResult
    from lenstap.studies.steering.sweep import steering_sweep as steering_sweep
    from lenstap.studies.tracking import DriftTracker as DriftTracker


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lenstap' has no attribute {name!r}")
    return getattr(_import_module(f"lenstap.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
