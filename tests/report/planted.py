"""Tables for each kind of report, written by hand, and ways to change them."""
# ruff: noqa: E501

import numpy as np
import pandas as pd

from lenstap.interventions.causal.verdicts import DRIVES

NAN = float("nan")
STATES = [0, 1, 2, 3]
SITES = ["in", "a", "b", "out"]


def table(**columns):
    """One value stands for a whole column."""
    rows = max((len(v) for v in columns.values() if np.ndim(v)), default=1)
    return pd.DataFrame(columns, index=range(rows))


def whole(*values):
    return pd.array(values, dtype="Int64")


def changed(kind, changes):
    """A key is a setting, a table, or "table.column". None removes a table, and 0 its rows."""
    tables, manifest = (dict(part) for part in PLANTED[kind])
    for key, value in changes.items():
        name, _, column = key.partition(".")
        if column:
            tables[name] = tables[name].assign(**{column: value})
        elif isinstance(value, pd.DataFrame):
            tables[name] = value
        elif name not in tables:
            manifest[name] = value
        elif value is None:
            del tables[name]
        else:
            tables[name] = tables[name].head(value)
    return tables, manifest


def effects(shares, **columns):
    shares = np.array(shares)
    bounds = {"low": list(2 * shares - 0.01), "high": list(2 * shares + 0.01)}
    bounds |= {"recovery_low": list(shares - 0.005), "recovery_high": list(shares + 0.005)}
    return table(**columns, effect=list(2 * shares), recovery=list(shares), **bounds)


# fmt: off
PLANTED = {
    "patch": (
        {"patching": effects(
            [0.05, 0.8, -0.3], layer=[0, 1, 2], clean=2.0, corrupt=0.0, patched=[0.1, 1.6, -0.6], n=8
        )},
        {"site": "resid_post", "metric": "logit_diff", "direction": "denoise", "n_layers": 3},
    ),
    "edges": (
        {"edges": effects([0.001, 0.8, -0.3], sender=["input", "a0.h1", "m0"], receiver="logits")},
        {"direction": "denoise", "method": "exact", "metric": "kl", "clean": 2.0, "corrupt": 0.0},
    ),
    "circuit": (
        {
            "faithfulness": table(
                size=9, n_edges=8, faithfulness=0.8, low=0.7, high=0.9,
                random=0.1, random_low=0.0, random_high=0.2, random_edges=8,
                kl_kept=0.6, n_heads=3,
            ),
            "edges": table(sender="m0", receiver="a1.h2<k>", score=1.0, size=9),
            "scores": table(score=[1.0] * 40),
        },
        {"held_out_pairs": 30, "metric": "logit_diff", "clean": 2.0, "corrupt": 0.0},
    ),
    "compare": (
        {
            "similarity": table(
                checkpoint="new", state=STATES, site=SITES, n=99, cosine=[1, 0.9, 0.7, 0.8],
                cka=[1, 0.6, 0.9, 0.9], effective_rank_a=9.0, effective_rank_b=[9, 9, 8, 5.0],
            ),
            "moved": table(checkpoint="new", state=2, token=" bank", cosine=0.4),
            "output": table(
                checkpoint="new", loss_a=3.0, loss_b=2.5, difference=-0.5, low=-0.6, high=-0.4, kl=0.3
            ),
            "use": table(
                checkpoint="new", word="bank", state=1, by_construction=False,
                readout_source="contrast", verdict_a=DRIVES, verdict_b=DRIVES,
                separation_a=0.1, separation_b=0.1, gap_a=2.0, gap_b=2.0,
                effect_a=0.5, effect_b=1.5, difference=1.0, low=0.8, high=1.2,
                recovery_a=0.25, recovery_b=0.75, recovery_low=0.4, recovery_high=0.6,
            ),
        },
        {"checkpoints": ["new"], "n_layers": 2, "test": {"marked": True}},
    ),
    "corpus": (
        {
            "anisotropy": table(
                model="m", state=STATES, anisotropy=0.5, without_first=0.5, n_sinks=4,
                without_sinks=[0.1, 0.3, 0.9, 0.5],
            ),
            "rogue_dimensions": table(
                model="m", state=STATES, sinks="excluded", dimension=7, share=0.6
            ),
            "norms": table(
                model="m", state=STATES, sink_norm=[1, 40, 2, 1.0], without_sinks=1.0,
                n_sinks=4, n_later_sinks=1,
            ),
            "half_life": table(
                model="m", by=["all", "all", "piece", "piece"], state=whole(1, None, 1, 2),
                group=["all", "all", "later piece", "whole word"], share=[0.9, 0.1, 1, 1],
                n=[90, 10, 20, 80],
            ),
            "words": table(
                model="m", token_id=[1, 2], context_dominance=whole(2, None),
                context_dominance_adjusted=whole(0, 2), context_dominance_z_scored=whole(None, None),
            ),
            "rotation": table(
                model="m", state=STATES, site=SITES, depth=0.5, cosine=[1, 0.3, 0.05, 0.02],
                unmapped=[1, 0.5, 0.02, 0.01], rotated=[1, 0.95, 0.9, 0.8], linear=0.97,
                unseen=0.9, shuffled=0.03,
            ),
        },
        {"models": {"m": {"n_tokens": 100, "n_layers": 2}}, "threshold": 0.1},
    ),
    "drift": (
        {
            "summary": table(
                id=["x", "y"], word="bank", sense=["a", "b"], half_life=whole(1, 1),
                final_identity=0.05, lowest_context=0.6, context_dominance=whole(2, 2),
                context_dominance_adjusted=whole(1, 1),
            ),
            "identity": table(word="bank", state=STATES, context=[1, 0.8, 0.6, 0.9]),
            "separation": table(
                word="bank", metric="cosine", state=STATES, separation=[0, 0.3, 0.4, 0.1],
                adjusted=[0, 0.5, 0.4, 0.2], p=[1, 0.01, 0.01, 0.3], n=40,
            ),
            "last_step": table(
                step=["before", "block", "normalise", "gain"], separation=[0.3, 0.4, 0.4, 0.1],
                between=[0.5, 0.9, 0.9, 0.95],
            ),
            "attribution": table(
                layer=[0, 1], component=["head", "mlp"], head=whole(3, None),
                separation=[0.2, 0.1], identity=[-0.1, -0.5],
            ),
            "sources": table(
                id="x", word="bank", measure="separation", layer=0, head=3, position=[0, 1, 2],
                token=["The", " river", " bank"], attention=[0.3, 0.6, 0.1],
                in_word=[False, False, True],
            ),
            "lens": table(state=STATES, output_rank=[9.0, 1, 1, 1]),
            "relatedness": table(
                state=STATES, spearman=[0, 0.2, 0.6, 0.5], spearman_noun=0.7, spearman_verb=0.0
            ),
            "neighbour_accuracy": table(state=STATES, accuracy=[0.5, 0.9, 0.7, 0.7], majority=0.5),
        },
        {"n_layers": 2, "threshold": 0.1, "model": "m"},
    ),
    "comparison": (
        {
            "models": table(
                model=["m", "n"], n_layers=4, half_life=[1.0, 2], half_life_depth=[0.25, 0.5],
                lowest_context=0.6, lowest_context_depth=0.75,
                peak_separation=0.2, peak_separation_depth=[0.5, 1],
            ),
            "by_depth": table(model="m", state=STATES, depth=0.5),
            "senses_by_depth": table(model="m", state=STATES, depth=0.5),
        },
        {},
    ),
    "windows": (
        {"windows": table(
            step=[0, 0, 10, 10], state=[0, 1] * 2, site=["in", "a"] * 2, word="bank",
            separation=[0, 0.1, 0, 0.4], identity=[1, 0.5, 1, 0.2], verdict="some",
            separated=[False, True] * 2, used=[False, False, False, True],
        )},
        {"value": "separation", "keys": ["word"], "steps": None, "model": "m", "n_layers": 1,
         "marked": True},
    ),
    "decisions": (
        {
            "summary": table(
                system=["choice", "generation", "constant"], accuracy=[0.9, 0.7, 0.5],
                p=[0.001, 0.01, NAN], over_constant=[0.4, 0.2, 0], commonest="yes",
                commonest_share=0.6, label_probability=[0.8, NAN, NAN],
            ),
            "scores": table(
                system=["choice", "generation"], n=100, accuracy=[0.9, 0.6], validity=[1, 0.8],
                normalised_accuracy=[0.9, 0.7], normalised_validity=[1, 0.9],
                calibration_error=[0.05, NAN],
            ),
            "paired": table(
                measure="normalised_accuracy", system_a="choice", system_b="generation",
                difference=0.2, p=0.01, n=100,
            ),
            "invalid": table(system="generation", kind="case", count=20),
            "calibration": table(system="choice", confidence=0.95, accuracy=0.9, n=100),
            "readout": table(
                state=STATES, accuracy=[0.5, 0.6, 0.8, 0.7], separation=[0, 0.1, 0.3, 0.2],
                separation_p=[1, 0.01, 0.01, 0.01],
            ),
        },
        {"model": "m", "n_layers": 2},
    ),
    "capture": (
        {
            "stored": table(state=whole(1, 2), bytes=10**6),
            "identity": table(state=[1, 2], identity=[0.5, 0.2]),
        },
        {"model": "m", "n_layers": 2, "n_tokens": 50, "corpus": "c.txt", "run": "r",
         "resumed_steps": 0, "n_steps": 5},
    ),
    "check": (
        {"checks": table(check=["states", "replay"], status="passed", detail="slow")},
        {"model": "m", "can_patch": True, "can_capture": True, "tolerance": 0.01},
    ),
    "memory": (
        {
            "memory": table(
                layer=["embed", "blocks.0"], phase="forward", parameter_bytes=[1000, 5000],
                gradient_bytes=0, optimizer_bytes=0, saved_bytes=0, kv_cache_bytes=0,
                buffer_bytes=0, growth_bytes=0, peak_bytes=[900, 100], seconds=0.1,
            ),
            "totals": table(
                device="cpu", peak_bytes=9000, reserved_bytes=NAN, layer="embed", phase="forward"
            ),
            "timeline": table(device="cpu"),
        },
        {"model": "m"},
    ),
}
# fmt: on
