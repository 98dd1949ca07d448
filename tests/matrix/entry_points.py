"""The rows. Each calls one entry point on a `Cell`, and compares it with the cell's oracle.

To add one, write a function under `@row`. It lets a refusal through; refusals.py lists those.
"""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from statistics import mean

import torch

import lenstap as lt
from lenstap.core import ranks
from tests.matrix.inputs import CLEAN, CORRUPT, batch_of
from tests.matrix.oracle import EDITED, PADDING, READ, assert_differ, assert_equal, hooked
from tests.models import WIDTH, Autoencoder
from tests.multimodal import IMAGE


@dataclass(frozen=True)
class EntryPoint:
    check: Callable
    #: "calls" if it surrounds the user's own calls, "prompts" if it is given them, or "nothing".
    takes: str


ENTRY_POINTS = {}
#: The public functions that run no prompt through a model.
WITHOUT_A_FORWARD = {
    *("adapt", "load_model", "estimate_memory"),
    *("load", "load_direction", "save", "show", "compare_models", "score_decisions"),
    *("read_contexts", "read_corpus", "read_prompt_pairs"),
}


def row(takes, name=None):
    def add(check):
        ENTRY_POINTS[name or check.__name__] = EntryPoint(check, takes)
        return check

    return add


_UNIT = torch.nn.functional.normalize(torch.arange(WIDTH).sin(), dim=0)
_DIRECTION = lt.Direction(
    word="concept",
    state=EDITED,
    basis=_UNIT[None],
    means={"a": -_UNIT, "b": 2 * _UNIT},
    centre=_UNIT / 2,
    eraser=_UNIT.expand(2, 1, -1),
)


def _edits_alike(cell, edit, change, *, everywhere=False):
    """`edit(positions)` must act on the user's call as `change` does in a plain hook.

    The positions are one inside each prompt, and the first that the longest one generates.
    """
    width = batch_of(cell.given())["input_ids"].shape[1]
    positions = [cell.kind.learned_tokens + position for position in (2, width)]

    def at_positions(old, position):
        chosen = (position == positions[0]) | (position == positions[1]) | everywhere
        return torch.where(chosen[..., None], change(old.cpu()).to(old.device), old)

    with hooked((cell.block(EDITED), cell.with_positions(at_positions))):
        expected = cell.own_call()
    with edit(positions):
        assert_equal(cell.own_call(), expected)
    assert_differ(cell.own_call(), expected)


@row("calls")
def watch(cell):
    seen = []

    def keep(state, position):
        seen.append((state.cpu()[position.cpu() != PADDING], position[position != PADDING].cpu()))

    # Asked for its hidden states, a model with shared keys leaves out no token.
    config = getattr(cell.model, "config", None)
    with hooked((cell.block(READ), cell.with_positions(keep))):
        if config is not None:
            config.output_hidden_states = True
        try:
            expected = cell.own_call()
        finally:
            if config is not None:
                config.output_hidden_states = False
    with lt.watch(cell.model, lt.Capture(cell.folder), states=[READ]):
        assert_equal(cell.own_call(), expected)
    ranks.gather(None)  # One rank of a tensor-parallel group stores for all.
    run, (states, positions) = lt.load(cell.folder), map(torch.cat, zip(*seen, strict=True))
    assert_equal(run.states(READ), states)
    assert_equal(run.tokens["position"], positions)


@row("calls")
def patch(cell):
    def edit(positions):
        return lt.patch(cell.model, EDITED, 3 * _UNIT, positions=positions)

    _edits_alike(cell, edit, lambda old: 3 * _UNIT)


def _named_slots(cell):
    """A name that this input has, and the [rows, slots] of the prompts that it chooses."""
    given = cell.given()
    ids = batch_of(given)["input_ids"]
    if given.generating is not None and given.span != "image":
        return "generated", torch.zeros_like(ids, dtype=torch.bool)
    if given.span == "image":
        return "image", ids == IMAGE
    if given.span != "user" or cell.kind.bare:
        return "prompt", torch.ones(len(ids), cell.kind.learned_tokens + ids.shape[1]) > 0
    opening = len(cell.tokenizer.encode("u:"))
    before_end = (ids == cell.tokenizer.eos_token_id).cumsum(1) == 0
    chosen = before_end & (torch.arange(ids.shape[1]) >= opening)
    return "user", torch.nn.functional.pad(chosen, (cell.kind.learned_tokens, 0))


@row("calls", "named positions")
def named_positions(cell):
    (name, in_prompt), calls = _named_slots(cell), count()

    def in_span(old, position):
        later = torch.full((len(old), next(calls)), name == "generated")
        chosen = torch.cat([in_prompt, later], 1)[:, -old.shape[1] :]
        chosen = torch.nn.functional.pad(chosen, (old.shape[1] - chosen.shape[1], 0))
        return old + (chosen & (position.cpu() != PADDING))[..., None].mul(_UNIT).to(old.device)

    with hooked((cell.block(EDITED), cell.with_positions(in_span))):
        expected = cell.own_call()
    options = {"positions": name, "tokenizer": cell.tokenizer}
    with lt.patch(cell.model, EDITED, lambda old: old + _UNIT.to(old.device), **options):
        assert_equal(cell.own_call(), expected)
    assert_differ(cell.own_call(), expected)


@row("calls", "Projection")
def projection(cell):
    seen, probe = [], lt.Projection(_DIRECTION)

    def keep(state, position):
        seen.append(state.cpu()[position.cpu() != PADDING] @ _UNIT - 0.5)

    with hooked((cell.block(EDITED), cell.with_positions(keep))), lt.watch(cell.model, probe):
        cell.own_call()
    found, expected = probe.merged_across_ranks().compute().iloc[0], torch.cat(seen)
    assert_equal(found[["projection", "std"]], [expected.mean(), expected.std(correction=0)])
    assert found["n"] == len(expected) * cell.replicas


@row("calls")
def hook_points(cell):
    @contextmanager
    def edit(_):
        with lt.hook_points(cell.model, [EDITED]) as points:
            points.add_hook("blocks.0.hook_resid_post", lambda old, hook: old.roll(1, -1))
            yield

    _edits_alike(cell, edit, lambda old: old.roll(1, -1), everywhere=True)


@row("calls")
def steer(cell):
    def edit(positions):
        return lt.steer(cell.model, _DIRECTION, toward="b", strength=2, positions=positions)

    _edits_alike(cell, edit, lambda old: old + 6 * _UNIT)


@row("calls")
def erase(cell):
    _edits_alike(
        cell,
        lambda positions: lt.erase(cell.model, _DIRECTION, positions=positions),
        lambda old: old - ((old @ _UNIT) - 0.5)[..., None] * _UNIT,
    )


@row("prompts")
def cache(cell):
    given = cell.given()
    kept = lt.cache(cell.model, given.together, [READ], tokenizer=cell.tokenizer)
    assert_equal(kept[READ].cpu()[kept.mask.cpu()], torch.cat(cell.states(given.alone)))


@row("prompts")
def look(cell):
    given, answers = cell.given(), cell.metric["answers"]
    if cell.kind.sigmoid and cell.model.config.num_labels > 1:
        answers = (1, 2)
    view = lt.look(cell.model, given.each[0], answers=answers, tokenizer=cell.tokenizer)
    inputs, by_state = given.alone[0], view.tokens.groupby("state")
    assert_equal(by_state.get_group(READ).norm, cell.states([inputs])[0].norm(dim=-1))
    logits = cell.logits(inputs)
    difference = logits[1] - logits[2] if len(logits) > 1 else logits[0]
    assert_equal([view.manifest["logit_diff"]], [difference])
    if cell.kind.predicts != "classes":
        last = by_state.get_group(view.tokens.state.max())
        assert_equal(last.top_prob, cell.forward(inputs)[0].softmax(-1).amax(-1))
    said = " ".join(view.caveats)
    assert view.attention.empty == ("Attention is left out" in said)
    assert view.attribution.empty == cell.kind.encoder == ("attribution is left out" in said)
    if cap := getattr(getattr(cell.model, "config", None), "final_logit_softcapping", None):
        difference = -cap * (logits[1:3] / cap).atanh().diff()[0]
    if not cell.kind.encoder:
        assert_equal([view.attribution.logit.sum()], [difference])
        assert ("other" in set(view.attribution.component)) == ("does to the stream" in said)


def _corpus_states(cell, given):
    return torch.cat(cell.states(given.as_corpus or given.alone))


@row("prompts")
def capture_corpus(cell):
    given = cell.given()
    options = {"tokenizer": cell.tokenizer, "states": [READ]}
    lt.capture_corpus(cell.model, given.together, cell.folder, **options)
    stored, expected = lt.load(cell.folder).states(READ), _corpus_states(cell, given)
    # Texts may be stored in another order.
    assert_equal(stored.sort(0).values, expected.sort(0).values)


@row("prompts")
def corpus(cell):
    given = cell.given()
    norms = lt.corpus(cell.model, given.together, tokenizer=cell.tokenizer).norms
    found, expected = norms[norms["state"] == READ], _corpus_states(cell, given)
    assert_equal(found["n"], [len(expected)])
    assert_equal(found["norm"], expected.norm(dim=1).mean()[None])


@row("prompts")
def compare(cell):
    given, other = cell.given(), replace(cell, model=cell.kind.build())
    for weight in other.block(EDITED).parameters():
        weight.data *= 1.5
    options = {"tokenizer": cell.tokenizer, "states": [READ]}
    found = lt.compare(cell.model, other.model, given.together, **options)
    cosines = torch.cosine_similarity(_corpus_states(cell, given), _corpus_states(other, given))
    assert_equal(found.similarity["cosine"], cosines.mean()[None])
    assert_differ(cosines.mean(), 1.0)
    assert (found.output is not None) == (cell.kind.predicts == "next")
    if found.output is not None:
        rows = given.as_corpus or given.alone
        logits = torch.cat([other.forward(inputs)[0, :-1] for inputs in rows])
        following = torch.cat([inputs["input_ids"][0, 1:] for inputs in rows])
        loss = torch.nn.functional.cross_entropy(logits, following)
        assert_equal(found.output["loss_b"], loss[None])


def _contexts(cell, count):
    """Rows of two labels, and each one's own inputs by its id."""
    rows, inputs = [], {}
    for label in (CLEAN, CORRUPT):
        given = cell.given(label, count)
        for number, (prompt, alone) in enumerate(zip(given.each, given.alone, strict=True)):
            rows.append({"id": f"{label}{number}", "text": prompt, "label": label})
            inputs[rows[-1]["id"]] = alone
    return rows, inputs


def _last_token(cell):
    """Of a text without a marked word. An encoder's closing token is no part of the text."""
    return -2 if cell.kind.encoder else -1


def _last_norms(cell, inputs):
    return torch.stack([state[_last_token(cell)].norm() for state in cell.states(inputs.values())])


@row("prompts")
def drift(cell):
    rows, inputs = _contexts(cell, 2)
    table = lt.drift(cell.model, rows, tokenizer=cell.tokenizer, detail=0, permutations=9).identity
    found = table[table["state"] == READ].set_index("id")["norm"]
    assert_equal(found[list(inputs)], _last_norms(cell, inputs))


@row("prompts", "DriftTracker")
def tracker(cell):
    rows, inputs = _contexts(cell, 2)
    table = lt.DriftTracker(cell.model, rows, tokenizer=cell.tokenizer).measure(0)
    assert_equal(table["norm"][table["state"] == READ], _last_norms(cell, inputs).mean()[None])


@row("prompts")
def directions(cell):
    rows, inputs = _contexts(cell, 2)
    found = lt.directions(cell.model, rows, states=[READ], tokenizer=cell.tokenizer)[READ]
    last = torch.stack([state[_last_token(cell)] for state in cell.states(inputs.values())])
    assert_equal(found.step(CLEAN), last[:2].mean(0) - last[2:].mean(0))


@row("prompts")
def steering_sweep(cell):
    given = cell.given()
    options = {"strengths": [1], "positions": None, "max_new_tokens": 2, "score": len}
    result = lt.steering_sweep(
        cell.model, {EDITED: 9 * _UNIT}, given.together, tokenizer=cell.tokenizer, **options
    )
    texts = result.generations.query("direction == 'given'")
    for text, inputs in zip(texts.itertuples(), given.alone, strict=True):
        tokens, losses = result.tokens.query(f"generation == {text.generation}"), []
        for token in tokens["token_id"]:
            push = cell.block(EDITED), lambda old: old + 9 * _UNIT.to(old.device)
            assert token == cell.logits(inputs, push).argmax()
            losses.append(-float(cell.logits(inputs).log_softmax(0)[token]))
            inputs = _followed_by(inputs, token)
        assert_equal(tokens["loss"], losses)


def _followed_by(inputs, token):
    """The mask and the type ids go on as they end."""
    by_token = [name for name, own in inputs.items() if own.shape == inputs["input_ids"].shape]
    longer = {name: torch.cat([inputs[name], inputs[name][:, -1:]], 1) for name in by_token}
    longer["input_ids"][0, -1] = token
    return {**inputs, **longer}


def _writing(donor, position):
    """A change that puts the donor's vector at a position of the text."""

    def change(old):
        new = old.clone()
        new[0, position] = donor.to(old.device)
        return new

    return change


@row("prompts")
def causal(cell):
    rows, inputs = _contexts(cell, 4)
    plain = {name: cell.logits(alone) for name, alone in inputs.items()}
    tokens, last = {CLEAN: [1], CORRUPT: [2]}, _last_token(cell)
    if len(next(iter(plain.values()))) == 1:
        tokens = {CLEAN: [0], CORRUPT: []}
    options = {"states": [EDITED], "folds": 2, "detail": False, "placebos": False, "read": "end"}
    result = lt.causal(cell.model, rows, contrast=tokens, tokenizer=cell.tokenizer, **options)
    states = dict(zip(inputs, cell.states(inputs.values(), EDITED), strict=True))
    gaps, effects, pairs = [], [], result.causal_pairs
    for recipient, donor in zip(pairs["recipient"], pairs["donor"], strict=True):
        change = cell.block(EDITED), _writing(states[donor][last], last)
        toward, away = tokens[donor[:-1]], tokens[recipient[:-1]]
        for values, logits in (
            (gaps, plain[donor]),
            (effects, cell.logits(inputs[recipient], change)),
        ):
            moved = logits - plain[recipient]
            values.append(float(moved[toward].sum() - moved[away].sum()))
    full = result.effects.query("intervention == 'full' and readout == 'contrast'")["effect"]
    assert_equal([*pairs["contrast_gap"], *full], [*gaps, mean(effects)])


def _pairs(cell):
    clean, corrupt = cell.given(CLEAN), cell.given(CORRUPT)
    return clean, corrupt, list(zip(clean.alone, corrupt.alone, strict=True))


@row("prompts")
def sweep(cell):
    clean, corrupt, pairs = _pairs(cell)
    changed = int((pairs[0][0]["input_ids"] != pairs[0][1]["input_ids"]).nonzero()[0, 1])
    # With a picture, 3 lies inside it.
    positions = sorted({3, changed, changed + 1})
    options = {"layers": [EDITED], "positions": positions, "tokenizer": cell.tokenizer}
    table = lt.sweep(cell.model, clean.together, corrupt.together, **cell.metric, **options)
    donors = cell.states(clean.alone, EDITED)
    patched = [
        mean(
            cell.score(inputs, (cell.block(EDITED), _writing(donor[at], at - len(donor))))
            for inputs, donor in zip(corrupt.alone, donors, strict=True)
        )
        for at in positions
    ]
    plain = [mean(map(cell.score, given.alone)) for given in (clean, corrupt)]
    assert_equal([table["clean"][0], table["corrupt"][0], *table["patched"]], plain + patched)
    assert_differ(patched, plain[1])


@row("prompts")
def causal_trace(cell):
    """The noise is lenstap's own, but to restore all that it touched must undo it."""
    given = cell.given()
    options = {"site": "resid_pre", "layers": [0], "span_tokens": "all", "samples": 1}
    options |= {"span": given.span, "positions": [given.span], "answers": [0, 0]}
    prompts = given.spanned or given.together
    restored = lt.causal_trace(cell.model, prompts, tokenizer=cell.tokenizer, **options).iloc[0]
    logits = torch.stack([cell.logits(inputs) for inputs in given.alone])
    expected = (logits.sigmoid() if cell.kind.sigmoid else logits.softmax(1))[:, 0].mean()
    assert_equal(restored[["clean", "patched"]], expected.expand(2))
    assert_differ(restored["corrupt"], expected)


def _mlp_to_logits(cell, donor, recipient):
    """The effect of the first MLP's write in the donor's run, on the logits alone."""
    block = cell.block(1)
    mlp = block.think if cell.kind.bare else block.mlp
    mlp = getattr(block, "post_feedforward_layernorm", mlp)
    change = cell.output(mlp, donor) - cell.output(mlp, recipient)
    change *= getattr(block, "residual_multiplier", 1)
    added = cell.block(-1), lambda old: old + change.to(old.device)
    return cell.score(recipient, added) - cell.score(recipient)


@row("prompts")
def edges(cell):
    clean, corrupt, pairs = _pairs(cell)
    options = {"senders": ["m0"], "receivers": ["logits"], "tokenizer": cell.tokenizer}
    table = lt.edges(cell.model, clean.together, corrupt.together, **cell.metric, **options)
    assert_equal(table["effect"], [mean(_mlp_to_logits(cell, *pair) for pair in pairs)])


@row("prompts")
def circuit(cell):
    """One pair chooses, and the other tests. With every edge, a circuit is the clean run."""
    clean, corrupt, pairs = _pairs(cell)
    options = cell.metric | {"tokenizer": cell.tokenizer}
    found = lt.circuit(cell.model, clean.together, corrupt.together, sizes=[4], steps=1, **options)
    tested = torch.tensor([found.manifest["clean"], found.manifest["corrupt"]])
    plain = torch.tensor([list(map(cell.score, pair)) for pair in pairs])
    assert_equal(tested, plain[(plain - tested).norm(dim=1).argmin()])
    whole = lt.circuit(cell.model, clean.together, corrupt.together, edges=found.scores, **options)
    gap = whole.manifest["clean"] - whole.manifest["corrupt"]
    rewired = whole.manifest["corrupt"] + gap * whole.faithfulness["faithfulness"]
    assert_equal(rewired, plain[:, :1].mean(0))


@row("prompts")
def decide(cell):
    rows = _contexts(cell, 1)[0]
    result = lt.decide(cell.model, rows, tokenizer=cell.tokenizer, max_new_tokens=2, readout=False)
    expected = []
    for message in rows:
        prompt = cell.tokenizer.encode(result.manifest["prompt"].format(message=message["text"]))
        for label in (CLEAN, CORRUPT):
            answer = [*cell.tokenizer.encode(label), cell.tokenizer.eos_token_id]
            logits = cell.forward({"input_ids": torch.tensor([prompt + answer[:-1]])})
            scores = logits[0, -len(answer) :].log_softmax(1)
            expected.append(float(scores[range(len(answer)), answer].sum()))
    assert_equal(result.label_scores["log_probability"], expected)


@row("nothing")
def check(cell):
    """It compares lenstap with the model by itself, so it must also notice a planted fault."""
    result = lt.check(cell.model)
    assert result.can_capture and result.can_patch, result.checks.to_string()
    status = result.checks.set_index("check")["status"]
    assert set(status[["states", "padding", "self_patch", "logits"]]) == {"passed"}
    reads_ids = hasattr(cell.block(EDITED), "per_layer_input_gate")  # So no state says it all.
    assert status["full_patch"] == ("limited" if reads_ids else "passed")
    with hooked((cell.block(EDITED), lambda old: old + old.roll(1, 0))):  # Texts leak into others.
        leaky = lt.check(cell.model)
    assert not leaky.can_capture and not leaky.can_patch


@row("prompts", "features")
def other_sites(cell):
    """Embeddings, a router and a module's features are cached, and a feature is swept."""
    sae, block, given = Autoencoder(), cell.block(EDITED), cell.given()
    inner = cell.model.module if cell.kind.bare else cell.model
    path = next(name for name, module in inner.named_modules() if module is block)
    table = inner.table if cell.kind.bare else inner.get_input_embeddings()
    features = lt.features(path, encode=sae.encode, decode=sae.decode)
    expected = torch.stack([sae.encode(one[-2]) for one in cell.states(given.alone, EDITED)])
    options = {"positions": [-2], "tokenizer": cell.tokenizer}
    cache = lt.cache(cell.model, given.together, ["embed", features], **options)
    assert_equal(cache[features][:, 0], expected)
    embedded = [cell.output(table, inputs)[-2] for inputs in given.alone]
    assert_equal(cache["embed"][:, 0], torch.stack(embedded))
    if (router := getattr(getattr(block, "mlp", None), "gate", None)) is not None:
        logits = []
        with hooked((router, lambda flat: logits.append(flat[-2]))):
            cell.states(given.alone)
        cache = lt.cache(cell.model, given.together, "router", **options)
        assert_equal(cache["router", EDITED - 1][:, 0], torch.stack(logits))
    strongest = int(expected.sum(0).argmax())
    options |= {"site": features, "neurons": [strongest], "ablate": "zero"}
    swept = lt.sweep(cell.model, given.together, **cell.metric, **options)
    states = torch.stack([one[-2] for one in cell.states(given.alone, EDITED)])
    ablated = states - expected[:, strongest, None] * sae.down.weight[:, strongest]
    patched = [
        cell.score(inputs, (block, _writing(state.detach(), -2)))
        for inputs, state in zip(given.alone, ablated, strict=True)
    ]
    assert_equal(swept["patched"], [mean(patched)])
