"""Which module of a block holds each kind of site, in the layouts that architectures use."""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # The command line reads the table of sites without importing torch.
    from torch import nn

    from lenstap.instrument.model.anatomy import Anatomy, Block

# How a fused projection lays out its output. The others hold all queries, all keys, all values.
_BY_KEY_HEAD = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "internlm2", "persimmon")
_CODEGEN_GROUPS = 4
_PARALLEL_FLAGS = ("use_parallel_residual", "parallel_attn", "new_decoder_architecture")
# What a block may multiply a sublayer's output by, as Granite's and MiniCPM's do.
_SCALES = ("residual_multiplier", "residual_scale")
_ATTENTION_SCALES = (*_SCALES, "attn_beta_factor", "attn_out_multiplier")
_MLP_SCALES = (*_SCALES, "mlp_beta_factor")

#: How a site is read and written: as its module's "input" or "output"; as an input that the block
#: also keeps as its "residual"; "inside" the module, which does not return it; or as the token
#: "embeddings", which the language model looks up or is given.
Access = Literal["input", "output", "residual", "inside", "embeddings"]


class ColumnShare(NamedTuple):
    """A site's share of a projection: the same columns of each of some equal groups."""

    groups: int
    start: int
    stop: int


class Placement(NamedTuple):
    """Where a site is in a block. With no module, or a width of 0, the block lacks it."""

    module: "nn.Module | None" = None
    access: Access = "output"
    shape: tuple[int, ...] = ()
    share: ColumnShare | None = None
    scale: float = 1.0


def place_of(anatomy: "Anatomy", block: "Block", kind: str) -> Placement:
    if kind == "router":
        return _router(block)
    locate = _projection if kind in ("q", "k", "v") else _whole
    return locate(anatomy, block, kind)


def _whole(anatomy: "Anatomy", block: "Block", kind: str) -> Placement:
    stream, neurons = (anatomy.d_model,), block.parts.get("mlp.out")
    # A hand-written block may attend in its own forward.
    attends = block.module if block.attention is None and anatomy.adapted else block.attention
    embedded = getattr(anatomy.embedding, "embedding_dim", anatomy.d_model)
    attention_scale, mlp_scale = (_scale(block.module, s) for s in (_ATTENTION_SCALES, _MLP_SCALES))
    if block.mlp_writer is neurons:  # Falcon-H1's MLP scales what its last projection gives.
        mlp_scale *= _scale(block.mlp, ("down_multiplier",))
    heads = anatomy.n_heads, _head_width(anatomy, block)
    return {
        "embed": Placement(anatomy.embedding, "embeddings", (embedded,)),
        "resid_pre": Placement(block.module, "input", stream),
        "pattern": Placement(attends, "inside", (anatomy.n_heads, -1)),
        "head": Placement(block.head_mixer, "input", heads),
        "attn_out": Placement(block.attention_writer, "output", stream, scale=attention_scale),
        "resid_mid": Placement(*_middle(anatomy, block), stream),
        "neurons": Placement(neurons, "input", _features(neurons)[:1]),
        "mlp_out": Placement(block.mlp_writer, "output", stream, scale=mlp_scale),
        "resid_post": Placement(block.module, "output", stream),
        # Without a final norm, the last two states are the same.
        "final": Placement(anatomy.final_norm or block.module, "output", stream),
    }[kind]


def _scale(module: "nn.Module | None", names: tuple[str, ...]) -> float:
    values = (getattr(module, name, None) for name in names)
    return next((float(value) for value in values if isinstance(value, int | float) and value), 1.0)


def _middle(anatomy: "Anatomy", block: "Block") -> tuple["nn.Module | None", Access]:
    """The stream between attention and MLP."""
    parts = block.parts
    if is_parallel(anatomy):
        return None, "residual"
    if anatomy.post_norm:
        return parts.get("ln1"), "output"
    # OLMo 2 normalises what each sublayer writes, and not what it reads.
    unnormed = "ln2_post" in parts and "ln1" not in parts
    return block.mlp if unnormed else parts.get("ln2"), "residual"


def _router(block: "Block") -> Placement:
    """The experts' logits. Most routers also choose the experts, so a patch must get inside."""
    for owner in block.module.modules():
        parts = dict(owner.named_children())
        router = parts.get("router", parts.get("gate"))
        if router is None or not ("experts" in parts or "Router" in type(router).__name__):
            continue
        for linear in router.modules():
            if (experts := _features(linear)[1]) and "Router" not in type(linear).__name__:
                return Placement(linear, "output", (experts,))
        weight = getattr(router, "weight", None)
        experts = len(weight) if getattr(weight, "ndim", 0) == 2 else 0  # type: ignore[arg-type]
        return Placement(router, "inside", (experts,))
    return Placement()


def is_parallel(anatomy: "Anatomy") -> bool:
    return any(getattr(anatomy.config, flag, False) for flag in _PARALLEL_FLAGS)


def _projection(anatomy: "Anatomy", block: "Block", kind: str) -> Placement:
    """Queries, keys or values as their projection gives them, before any norm or rotation."""
    d_head, heads = _head_width(anatomy, block), anatomy.n_heads
    fused = block.parts.get("attn.qkv")
    module = block.parts.get(f"attn.{kind}") if fused is None else fused
    if hasattr(fused, "original_component"):  # A bridge splits it in three, and runs those.
        fused, module = None, getattr(block.attention, kind, None)
    if not d_head or (width := _features(module)[1]) % d_head:
        return Placement()
    count = width // d_head
    if fused is None:
        if kind == "q" and count == 2 * heads:  # Each query is followed by its head's gate.
            return Placement(module, "output", (heads, d_head), ColumnShare(heads, 0, d_head))
        fits = count == heads if kind == "q" else count and heads % count == 0
        return Placement(module if fits else None, "output", (count, d_head))
    key_heads = (count - heads) // 2
    if key_heads < 1:
        return Placement()
    groups, order = (key_heads if _family(anatomy) in _BY_KEY_HEAD else 1), "qkv"
    if _family(anatomy) == "codegen":
        groups, order = _CODEGEN_GROUPS, "qvk"
    counts = {"q": heads, "k": key_heads, "v": key_heads}
    start = sum(counts[earlier] for earlier in order[: order.index(kind)]) * d_head // groups
    share = ColumnShare(groups, start, start + counts[kind] * d_head // groups)
    return Placement(module, "output", (counts[kind], d_head), share)


def _family(anatomy: "Anatomy") -> str:
    return str(getattr(anatomy.config, "model_type", ""))


def _head_width(anatomy: "Anatomy", block: "Block") -> int:
    return _features(block.head_mixer)[0] // anatomy.n_heads if anatomy.n_heads else 0


def _features(module: "nn.Module | None") -> tuple[int, int]:
    """The widths into and out of a Linear or GPT-2's Conv1D, or zeros."""
    for names in (("in_features", "out_features"), ("nx", "nf")):
        if all(hasattr(module, name) for name in names):
            return getattr(module, names[0]), getattr(module, names[1])
    return 0, 0
