"""What the matrix cannot show of sharded models: split sites, unequal ranks, and training."""

import copy
import importlib.util
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from packaging.version import Version
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

import lenstap as lt
from benchmarks import main_job
from benchmarks.main_job import difference
from lenstap.core import private
from lenstap.instrument.model.anatomy import Anatomy
from lenstap.instrument.model.provenance import fingerprint
from lenstap.instrument.model.running import evaluating
from tests.models import Autoencoder, random_tokens, tiny_model, tiny_tokenizer
from tests.sharding import fsdp2, imitated_zero3, launch, llama, tensor_parallel
from tests.watching import assert_equal, plain_loss, train

SPLIT_SITES = ["q", "k", "v", "pattern", "head", "neurons"]
CLEAN, CORRUPT = [[5, 6, 7], [8, 9, 10, 11]], [[5, 12, 7], [8, 13, 10, 11]]
TEXTS = [f"The {a} {b} felt" for a in ("river", "team") for b in ("bank", "loan", "color", "day")]
USES = [lt.WordInContext(f"{t} light", "light", "ab"[i % 2]) for i, t in enumerate(TEXTS)]
CAUSAL = {"contrast": {"a": [1], "b": [200]}, "states": [1], "folds": 2, "placebos": False}
ON_TWO, ON_FOUR = {}, {}
TRANSFORMERS = Version(version("transformers")).release
close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


def on(checks, *variants):
    def add(check):
        for variant in variants or [None]:
            name = check.__name__ + (f"-{variant.__name__}" if variant else "")
            checks[name] = partial(check, variant) if variant else check

    return add


def assert_same_tables(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert difference(found[name], expected[name]) < 1e-3, name


def sweep(model, **options):
    options = {"answers": (3, 250), "site": "head"} | options
    return {"sweep": lt.sweep(model, CLEAN, CORRUPT, **options)}


def by_torch(model):
    """torch's own plan converts in hooks, where transformers' wraps the forward."""
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for block in model.model.layers:
        parallelize_module(block, init_device_mesh("cpu", (2,)), plan)
    return model


@on(ON_TWO, tensor_parallel, by_torch)
def split_sites_are_read_and_patched_whole(split, folder):
    whole, model, tokens = llama(), split(llama()), random_tokens()
    found, expected = (lt.cache(one, CLEAN, SPLIT_SITES) for one in (model, whole))
    close(dict(found), dict(expected))
    for site in ("blocks.1.q", "blocks.0.v", "blocks.1.head", "blocks.0.neurons"):
        logits = []
        for one in (model, whole):  # Rolled, so that values pass from rank to rank.
            with lt.patch(one, site, lambda old: old.flatten(1).roll(9, 1).view(old.shape)):
                logits.append(one(tokens).logits)
        close(*logits)
        assert not torch.allclose(logits[0], whole(tokens).logits, atol=1e-2)
    with lt.watch(model, lt.Capture(folder), sites=["blocks.1.head"], heads=[0, 3]):
        model(torch.tensor(CLEAN[:1]))
    dist.barrier()
    stored = lt.load(folder).states("blocks.1.attn.hook_z")
    close(stored.view(3, 2, -1), expected["blocks.1.attn.hook_z"][0, :3, [0, 3]])
    for site in ("pattern", "k"):
        options = {"site": site, "layers": [1]}
        assert_same_tables(sweep(model, **options), sweep(whole, **options))


@on(ON_TWO)
def uneven_parts_and_gradients(_):
    odd = TRANSFORMERS >= (5, 21)  # Earlier ones cannot run uneven parts themselves.
    sizes = {"vocab_size": 302 - odd, "intermediate_size": 64 - odd, "tie_word_embeddings": True}
    whole, model = llama(**sizes), tensor_parallel(llama(**sizes))
    assert fingerprint(Anatomy.of(model)) == fingerprint(Anatomy.of(whole))
    for options in (
        {"metric": "kl", "answers": None},
        {"site": "neurons", "layers": [1], "neurons": [0, 62], "fast": False},
        {"method": "attribution", "metric": "prob", "answers": 300},
    ):
        assert_same_tables(sweep(model, **options), sweep(whole, **options))


@on(ON_TWO)
def the_stream_and_two_logits_gather_nothing(_):
    model, calls, gather = tensor_parallel(llama()), [], dist.all_gather
    anatomy = Anatomy.of(model)
    sweep(anatomy, site="resid_pre")  # The first call compares the head with all the logits.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_gather", lambda *args: calls.append(1) or gather(*args))
        sweep(anatomy, site="resid_pre")
        lt.cache(anatomy, CLEAN, ["resid_post", "mlp_out"])
        assert not calls
        lt.cache(anatomy, CLEAN, ["blocks.1.head"])
        assert len(calls) == 1


@on(ON_TWO)
def a_group_refuses_calls_that_differ(folder):
    model, rank = tensor_parallel(llama()), dist.get_rank()
    with pytest.raises(lt.InputError, match="differ in their arguments"):
        sweep(model, layers=[rank])
    sae, unit = Autoencoder(seed=rank), torch.eye(32)[rank : rank + 1]
    direction = lt.Direction("light", 1, unit, {"a": -unit[0], "b": unit[0]}, unit[0], unit[None])
    for name, value in {
        "site": lt.features(1, encode=sae.encode, decode=sae.decode),
        "donor": llama(seed=rank),
        "subspace": direction,
        "checkpoint": folder / "only one" if rank else None,
    }.items():
        with pytest.raises(lt.InputError, match=rf"differ in their arguments \({name}\)"):
            sweep(model, **{name: value})
    folder.mkdir(exist_ok=True)
    (file := folder / f"{rank}.txt").write_text(TEXTS[rank])
    with pytest.raises(lt.InputError, match="differ in their prompts"):
        lt.corpus(model, file, tokenizer=tiny_tokenizer())
    # Only one rank finds saved work.
    expected = sweep(llama())
    assert_same_tables(sweep(model, checkpoint=folder / "work"), expected)
    assert_same_tables(sweep(model, checkpoint=folder / ("other" if rank else "work")), expected)


@on(ON_TWO)
def a_group_goes_on_after_one_ranks_metric_fails(_):
    model, rank = tensor_parallel(llama()), dist.get_rank()

    def metric(logits, _):
        return logits[:, 3] * (1 / (1 - rank))

    with pytest.raises(ZeroDivisionError if rank else lt.InputError):
        sweep(model, metric=metric, answers=None, method="attribution")
    assert_same_tables(sweep(model, layers=[1]), sweep(llama(), layers=[1]))


@on(ON_TWO)
def an_adapter_is_split_with_its_layers(_):
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "o_proj", "down_proj"]
    model, whole = (
        get_peft_model(one, LoraConfig(target_modules=targets, r=4)).eval()
        for one in (tensor_parallel(llama()), llama())
    )
    for (name, own), weight in zip(model.named_parameters(), whole.parameters(), strict=True):
        if "lora" in name:
            weight.data = torch.arange(weight.numel()).view(weight.shape).sin() / 4
            if hasattr(own, "placements"):
                weight = distribute_tensor(weight.data, own.device_mesh, own.placements)
            own.detach().copy_(weight)
    options = {"answers": (3, 250), "tokenizer": tiny_tokenizer()}
    found, expected, base = (lt.look(m, TEXTS[0], **options) for m in (model, whole, llama()))
    assert_same_tables(found.tables, expected.tables)
    assert difference(found.attribution, base.attribution) > 1e-2
    assert_same_tables(*(sweep(one, site="q", method="attribution") for one in (model, whole)))


@on(ON_TWO)
def threads_take_turns_in_any_order(_):
    model, layers = fsdp2(llama()), [[0], [2]][:: 1 - 2 * dist.get_rank()]
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda own: sweep(model, site="mlp_out", layers=own), layers))
    for tables, own in zip(found, layers, strict=True):
        assert_same_tables(tables, sweep(llama(), site="mlp_out", layers=own))
    assert not any("forward" in vars(module) for module in model.modules())


@on(ON_TWO)
def an_estimate_has_a_ranks_peak(_):
    """With so few tokens, the peak is that of the weights and their gradients."""
    for tied, optimizer in ((False, "none"), (True, "none"), (False, "adamw")):
        whole = llama(vocab_size=4000, num_hidden_layers=1, tie_word_embeddings=tied)
        model = tensor_parallel(whole).train()
        for weight in model.parameters():  # On a CPU, a rank's part is a view of the mapped file.
            own = getattr(weight, "_local_tensor", weight)
            own.data = own.data.clone()
        adamw = torch.optim.AdamW(model.parameters(), foreach=False)
        with lt.watch(model, memory := lt.Memory()):
            plain_loss(model, random_tokens(1, 2)).backward()
            if optimizer == "adamw":
                adamw.step()
        options = {"length": 2, "optimizer": optimizer, "device": "cpu", "tensor_parallel": 2}
        peak = memory.result().totals.peak_bytes.max()
        assert lt.estimate_memory(whole.config, **options).peak_bytes == pytest.approx(peak, 0.01)


@on(ON_TWO)
def fused_projections_are_gathered(_):
    for family in ("gpt_neox", "phi3"):
        models = tensor_parallel(tiny_model(family)), tiny_model(family)
        close(*(dict(lt.cache(model, CLEAN, SPLIT_SITES)) for model in models))


@on(ON_TWO, fsdp2, imitated_zero3)
def ranks_may_have_different_work(shard, _):
    whole, model, rank = llama(), shard(llama()), dist.get_rank()

    def work(one):
        if rank:
            return {"states": lt.corpus(one, TEXTS, tokenizer=tiny_tokenizer()).norms}
        return sweep(one, method="attribution")

    assert_same_tables(work(model), work(whole))
    assert_same_tables(sweep(model, split_ranks=True), sweep(whole))
    if rank:
        with pytest.raises(lt.InputError, match="outside"):
            sweep(model, answers=(3, 10**6))
    else:
        assert_same_tables(sweep(model), sweep(whole))
    with pytest.raises(lt.InputError, match="outside" if rank else "another rank has left"):
        sweep(model, answers=(3, 10**6 if rank else 4), split_ranks=True)


@on(ON_TWO, tensor_parallel, fsdp2, imitated_zero3)
def a_loop_reads_the_whole_head(shard, folder):
    whole, model, tokens, tables = llama(), shard(llama()), random_tokens(), []
    for one in (model, whole):
        with lt.watch(one, probe := lt.NextTokens()), torch.no_grad():
            one(tokens)
        tables.append({"next": probe.compute()})
    assert_same_tables(*tables)
    with lt.watch(model, lt.Capture(folder, unembedding=True)), torch.no_grad():
        model(tokens)
    dist.barrier()
    lt.load(folder).feed(probe := lt.NextTokens())
    assert difference(probe.compute(), tables[1]["next"]) < 1e-3


@on(ON_TWO)
def a_graph_holds_no_gathered_weights(_):
    model, held = fsdp2(llama()), []
    layer = model.model.layers[1].mlp.up_proj
    layer.register_forward_pre_hook(
        lambda own, _: held.append(StorageWeakRef(own.weight.untyped_storage()))
    )
    slopes = []
    for one in (model, llama()):
        with evaluating(one), torch.enable_grad():
            given = torch.ones(1, 3, one.config.hidden_size).cumsum(2).sin().requires_grad_()
            total = one(inputs_embeds=given).logits[..., 5].sum()
            assert held[0].expired()
            slopes += torch.autograd.grad(total, given)
    close(*slopes)


def fsdp2_in_bfloat16(model):
    return fsdp2(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))


def studies(model):
    tracker = lt.DriftTracker(model, USES, tokenizer=tiny_tokenizer(), causal=CAUSAL)
    return sweep(model, method="attribution") | {"tracker": tracker.measure(0)}


@cache
def studies_in_one_process():
    return studies(llama())


@on(ON_TWO, fsdp2, fsdp2_in_bfloat16, tensor_parallel)
def training_is_bit_equal_around_studies(shard, _):
    """They come between a forward and its backward, while gradients are accumulating."""
    runs, tables = [], []
    rows = slice(None) if shard is tensor_parallel else slice(dist.get_rank(), None, 2)
    for studied in (False, True):

        def loss_of(model, tokens, studied=studied, steps=iter(range(4))):  # noqa: B008
            step = next(steps)
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(step % 2 == 1)
            loss = plain_loss(model, tokens[rows])
            if studied and step == 1:
                tables.append(studies(model))
            return loss

        weights, generator = train(shard(llama()), loss_of, steps=4, accumulate=2)
        runs.append([*(getattr(w, "_local_tensor", w) for w in weights), generator])
    assert_equal(*runs)
    assert_same_tables(tables[0], studies_in_one_process())


if importlib.util.find_spec("deepspeed"):

    @on(ON_TWO)
    def deepspeed_trains_bit_equal_around_studies(_):
        import deepspeed

        zero = {"stage": 3, "stage3_param_persistence_threshold": 100}
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
        config |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
        runs = []
        for studied in (False, True):
            model = llama().train()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
            engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
            for step in range(6):
                loss = plain_loss(engine, random_tokens(seed=step)[dist.get_rank() :: 2])
                if studied and step in (1, 3):
                    found = studies(engine)
                    if step == 1:
                        assert_same_tables(found, studies_in_one_process())
                engine.backward(loss)
                engine.step()
            runs.append([weight.ds_tensor.clone() for weight in model.parameters()])
        assert_equal(*runs)
        trained, weights = llama(), list(model.parameters())
        found = studies(engine)
        with deepspeed.zero.GatheredParameters(weights):
            trained.load_state_dict(model.state_dict())
        assert_same_tables(found, studies(trained))


@on(ON_TWO)
def pipelines_and_the_first_fsdp_are_refused(folder):
    flat = FullyShardedDataParallel(llama(), device_id=torch.device("cpu"))
    with pytest.raises(lt.InputError, match="the first FSDP"):
        lt.cache(flat, CLEAN)
    llama().save_pretrained(folder)
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config={"pp_size": 2})
    with pytest.raises(lt.InputError, match="pipeline parallelism"):
        lt.watch(model, lt.Norms())


@on(ON_TWO)
def a_flag_splits_a_commands_model(folder):
    from lenstap.cli.main import main

    llama().save_pretrained(folder / "model")
    if dist.get_rank() == 0:
        tiny_tokenizer().save_pretrained(folder / "model")
        (folder / "texts.txt").write_text("\n".join(TEXTS))
    dist.barrier()
    words = f"capture {folder}/texts.txt --model {folder}/model --out {folder}/out".split()
    done = CliRunner().invoke(main, [*words, "--tensor-parallel", "2"])
    assert done.exit_code == 0, done.output
    dist.barrier()
    run = lt.load(folder / "out")
    assert len(run) == sum(len(tiny_tokenizer().encode(text)) for text in TEXTS)
    with pytest.raises(lt.InputError, match="does not divide its 2 key and value heads"):
        lt.load_model(folder / "model", tensor_parallel=3)


def split_job(model, folder):
    return main_job.over_ranks(model, "tensor", "cpu", folder / "model")


def sharded_job(model, folder):
    return main_job.over_ranks(model, "fsdp2", "cpu", folder)


@cache
def main_job_in_one_process():
    model, tokenizer = main_job.random_model(chats=True, tiny=True)
    job = main_job.MainJob(tokenizer, True, per_sense=4, n_states=1)
    with tempfile.TemporaryDirectory() as folder:
        return model, job, job.run(copy.deepcopy(model), Path(folder))


@on(ON_TWO, split_job, sharded_job)
def the_main_job_gives_one_processs_tables(place, folder):
    model, job, expected = main_job_in_one_process()
    model = place(copy.deepcopy(model), folder)
    found, share = job.run(model, folder), main_job.held_share(model)
    assert 0.49 < share < 0.52
    gaps = main_job.compare(found, expected).drop("Memory")
    assert not gaps.query(f"gap > {main_job.TOLERANCE}").to_dict("index")


@on(ON_FOUR)
def two_groups_count_each_token_once(folder):
    """Tensor parallelism within each pair of ranks, and FSDP2 across the pairs."""
    if TRANSFORMERS < (5, 18):
        with pytest.raises(lt.InputError, match=r"several groups need transformers 5\.18"):
            tensor_parallel(llama())
        return
    whole, model, tokens = llama(), tensor_parallel(llama()), random_tokens(4)
    # Before any forward, FSDP still refers to the empty weights that loading replaced.
    assert_same_tables(*(sweep(one, site="mlp_out", layers=[2]) for one in (model, whole)))
    with lt.watch(model, lt.Capture(folder / "loop"), split := lt.Norms()), torch.no_grad():
        model(tokens.chunk(2)[dist.get_rank() // 2])
    with lt.watch(whole, single := lt.Norms()), torch.no_grad():
        whole(tokens)
    assert difference(split.merged_across_ranks().compute(), single.compute()) < 1e-4
    assert len(lt.load(folder / "loop")) == tokens.numel()

    options = {"tokenizer": tiny_tokenizer(), "batch_tokens": 12}
    expected = lt.corpus(whole, TEXTS, **options).norms
    found = lt.corpus(model, TEXTS, split_ranks=True, checkpoint=folder / "work", **options)
    lt.capture_corpus(model, TEXTS, folder / "corpus", probe := lt.Norms(), **options)
    assert difference(found.norms, expected) < 1e-4
    assert set(probe.compute()["n"]) == set(expected["n"]) == {len(lt.load(folder / "corpus"))}
    assert_same_tables(*(sweep(one, method="attribution") for one in (model, whole)))
    assert_same_tables(sweep(model, split_ranks=True), sweep(whole))


@on(ON_FOUR)
def replicas_of_a_sharded_model_share_a_study(_):
    model, mesh = llama(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "parts"))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    assert_same_tables(sweep(model, split_ranks=True), sweep(llama()))
    assert private.timeout_of(dist.group.WORLD).total_seconds() == 60


@pytest.fixture(scope="module")
def judges(request, tmp_path_factory):
    for name in lt.__all__:  # Imported once, and not on each rank.
        getattr(lt, name)
    main_job_in_one_process(), studies_in_one_process()
    chosen = [item.callspec.id for item in request.session.items if item.module is request.module]
    judges = {}
    for size, checks in ((2, ON_TWO), (4, ON_FOUR)):
        if wanted := {name: check for name, check in checks.items() if name in chosen}:
            judges |= dict.fromkeys(wanted, launch(wanted, size, tmp_path_factory.mktemp("ranks")))
    return judges


@pytest.mark.parametrize("name", [*ON_TWO, *ON_FOUR])
def test_on_every_rank(judges, name):
    judges[name](name)
