"""The real Trainer and the real Lightning, logging to TensorBoard."""

from contextlib import nullcontext

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lenstap as lt
from lenstap.callbacks import lightning as for_lightning
from lenstap.callbacks import trainer as for_trainer
from lenstap.callbacks.session import Session
from tests.models import count_hooks, random_tokens, tiny_model
from tests.watching import Recorder, assert_equal, plain_loss

pytestmark = pytest.mark.filterwarnings("error::lenstap.LenstapWarning")
ROWS = random_tokens(16)
CONTEXTS = [
    {"text": f"The {clue} {verb} light", "word": "light", "sense": clue, "answer": answer}
    for clue, answer in (("color", " day"), ("team", " lead"))
    for verb in ("looked", "felt", "of", "bank")
]


def logged(folder):
    (file,) = folder.rglob("events.out.*")
    events = EventAccumulator(str(file)).Reload()
    return {
        tag.removeprefix("train/"): {event.step: event.value for event in events.Scalars(tag)}
        for tag in events.Tags()["scalars"]
    }


class ReadsEpoch(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        assert logs["epoch"] == state.epoch


def hugging_face(model, folder, *observers, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=0.01,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="no",
        report_to="tensorboard",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2])
    trainer.add_callback(ReadsEpoch)
    with for_trainer.WatchCallback(trainer, *observers, **options) if observers else nullcontext():
        trainer.train()


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        loss = plain_loss(self.model, batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        plain_loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def with_lightning(model, folder, *observers, strategy="auto", **options):
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=1 if strategy == "auto" else 2,
        max_steps=4,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        val_check_interval=6 if strategy == "auto" else 4,
        logger=TensorBoardLogger(folder),
        callbacks=[for_lightning.WatchCallback(*observers, **options)] if observers else [],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader
    trainer.fit(Module(model), loader(ROWS, 2, shuffle=True), loader(ROWS[:2], 2))


@pytest.mark.parametrize("fit", [hugging_face, with_lightning])
def test_training_is_unchanged_and_logged(fit, tmp_path, tokenizer):
    plain, model, identity, recorder = tiny_model(), tiny_model(), lt.Identity(), Recorder()
    causal = {"states": [2], "folds": 2}
    tracker = lt.DriftTracker(model, CONTEXTS, every=2, tokenizer=tokenizer, causal=causal)
    along = lt.Projection(lt.Direction.of(torch.eye(model.config.hidden_size)[3], 2))
    others = (recorder, lt.Windowed(lt.Identity(), steps=1), along)
    fit(plain, tmp_path / "plain")
    fit(model, tmp_path / "watched", identity, *others, tracker=tracker)
    assert_equal(model.state_dict(), plain.state_dict())
    assert not torch.equal(model.lm_head.weight, tiny_model().lm_head.weight)
    assert count_hooks(model) == count_hooks(plain)

    def mean_identity(steps):
        pairs = [(recorder.states[s][2], recorder.batches[s].embedding) for s in steps]
        return torch.cat([torch.cosine_similarity(*pair) for pair in pairs]).mean().item()

    recorder.assert_whole(range(len(recorder.batches)))
    training = [step for step, batch in recorder.batches.items() if batch.training]
    assert training == [0, 1, 2, 3, 4, 5, 7, 8]
    curves = logged(tmp_path / "watched")
    assert curves["loss"] == logged(tmp_path / "plain")["loss"]
    assert curves["lenstap/identity/state_02"] == pytest.approx(
        dict(zip(curves["loss"], map(mean_identity, (training[:4], training[4:])), strict=True)),
        abs=1e-6,
    )
    halves = (training[:4], training[4:])
    means = [
        torch.cat([recorder.states[s][2][:, 3] for s in half]).mean().item() for half in halves
    ]
    assert list(curves["lenstap/projection/state_02"].values()) == pytest.approx(means, abs=1e-6)
    assert identity.compute().identity[2] == pytest.approx(
        mean_identity(recorder.batches), abs=1e-6
    )
    tracked = tracker.compute().query("state == 2").set_index("step").separation.to_dict()
    assert list(tracked) == [0, 2, 4]
    assert curves["lenstap/tracked_separation/state_02"] == pytest.approx(tracked)
    effects = tracker.compute().query("state == 2").set_index("step").effect.to_dict()
    assert curves["lenstap/tracked_effect/state_02"] == pytest.approx(effects)
    assert len(set(effects.values())) == 3


def test_probes_come_home_from_lightnings_workers(tmp_path, tokenizer, monkeypatch):
    for name in ("MASTER_ADDR", "MASTER_PORT"):  # Lightning sets them for good.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    model, identity = tiny_model(), lt.Identity()
    with lt.watch(model, identity):
        model(ROWS[:1])
    tracker = lt.DriftTracker(model, CONTEXTS, every=4, tokenizer=tokenizer)
    capture = lt.Capture(tmp_path / "run")
    with_lightning(model, tmp_path, identity, capture, tracker=tracker, strategy="ddp_notebook")
    run = lt.load(tmp_path / "run")
    assert set(run.steps["rank"]) == {0, 1}
    assert set(identity.compute().n) == {ROWS.shape[1] + len(run)}
    assert tracker.compute().step.unique().tolist() == [0, 4]
    trained = tracker.compute().query("step == 4").identity.tolist()
    assert tracker.measure(4).identity.tolist() == pytest.approx(trained)


@pytest.mark.parametrize("fit", [hugging_face, with_lightning])
def test_a_crash_closes_the_watch(fit, tmp_path):
    model, recorder = tiny_model(), Recorder()
    model.lm_head.register_forward_hook(lambda head, *_: 1 / 0 if head.training else None)
    with pytest.raises(ZeroDivisionError):
        fit(model, tmp_path, recorder)
    assert recorder.closed == 1
    assert not model.transformer._forward_pre_hooks


def test_which_probes_are_logged_and_under_what_names():
    model = tiny_model()
    separation = lt.Separation(by="sense")
    probes = [lt.Identity(), lt.WithoutSinks(lt.Identity()), lt.Anisotropy(), separation]
    session = Session([*probes, lt.HalfLife(), lt.RogueDimensions()], None, {"states": [2]})
    session.begin(model)
    session.mark_training_step(True)
    session.watch.tag(sense=["a", "b"])
    model(ROWS[:2])
    scalars = session.recent()
    assert session.recent() == {}
    session.end()
    metrics = ("cosine", "euclidean", "unit_euclidean")
    names = ["identity", "identity_2", "anisotropy", *(f"separation_{m}" for m in metrics)]
    names.append("half_life_share")
    assert list(scalars) == [f"lenstap/{name}/state_02" for name in names]
    assert scalars["lenstap/identity_2/state_02"] == probes[1].compute().identity[0]


def test_misuse():
    with pytest.raises(lt.InputError, match="must be a Trainer"):
        for_trainer.WatchCallback(lt.Identity())
    with pytest.raises(lt.InputError, match="needs observers"):
        for_lightning.WatchCallback()
