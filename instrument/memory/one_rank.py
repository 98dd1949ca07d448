"""A model without data, cut down to what one rank holds under transformers' tensor parallelism.

No process group is made, since the caller may be inside one.
"""

import re
from typing import Any

import torch
from torch import nn

from lenstap.core.errors import InputError

#: For each style of a `tp_plan`, the axis that it splits in a weight and in a bias.
_AXES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(
        ("colwise", "packed_colwise", "colwise_gather_output", "colwise_rep"), (-2, -1)
    ),
    **dict.fromkeys(
        ("rowwise", "packed_rowwise", "rowwise_split_input", "rowwise_rep"), (-1, None)
    ),
    "embedding_rowwise": (0, None),
    **dict.fromkeys(("replicated_with_grad_allreduce", "replicate", "all_reduce"), (None, None)),
    **dict.fromkeys(("moe_tp_experts", "moe_identity_expert", "mla_kv_a_proj"), (None, None)),
}
_GATHERS_OUTPUT = ("colwise_gather_output", "colwise_rep")
_SPLITS_INPUT = ("rowwise_split_input", "rowwise_rep")


def keep_one_rank(model: Any, ranks: int) -> None:
    """Shrink the weights to the first rank's, which are the largest. The model is changed."""
    plan, config = model.tp_plan or {}, model.config.get_text_config()
    if "colwise" not in plan.values() and not set(_SPLITS_INPUT) & set(plan.values()):
        raise InputError(f"transformers has no tensor-parallel plan for {config.model_type}")
    if unknown := sorted(set(plan.values()) - set(_AXES)):
        raise InputError(f"cannot estimate the tensor-parallel style {unknown[0]!r} of this model")
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks and not set(_SPLITS_INPUT) & set(plan.values()):
        raise InputError(f"tensor_parallel={ranks} does not divide the {heads} key and value heads")

    shares: dict[torch.Tensor, nn.Parameter] = {}
    for path, module in model.named_modules():
        pattern = re.sub(r"\.\d+(?=\.|$)", ".*", path)
        for name, whole in module.named_parameters(recurse=False):
            style = plan.get(f"{pattern}.{name}", plan.get(pattern, "replicate"))
            if (axis := _AXES[style][name.endswith("bias")]) is not None:
                shape = list(whole.shape)
                shape[axis] = -(-shape[axis] // ranks)
                shares[whole] = nn.Parameter(whole.new_empty(shape), whole.requires_grad)
        if isinstance(module, nn.Linear) and module.weight in shares:
            _fit_linear(module, plan.get(pattern, ""), *shares[module.weight].shape)
        if isinstance(module, nn.Embedding) and module.weight in shares:
            module.register_forward_hook(_with_whole_gradient)
    # Afterwards, so that tied weights stay tied.
    for module in model.modules():
        for name, whole in list(module.named_parameters(recurse=False)):
            setattr(module, name, shares.get(whole, whole))


def _fit_linear(linear: nn.Linear, style: str, n_out: int, n_in: int) -> None:
    """Make the tensors that the ranks' exchange would make. LoRA reads the sizes that are set."""
    whole = linear.out_features
    if style in _GATHERS_OUTPUT:
        gather: Any = _Gathered.apply
        linear.register_forward_hook(lambda _, __, out: gather(out, whole))
    elif style in _SPLITS_INPUT:
        linear.register_forward_pre_hook(lambda _, args: (args[0][..., :n_in].contiguous(),))
    else:
        linear.out_features, linear.in_features = n_out, n_in


def _with_whole_gradient(table: Any, _: object, output: torch.Tensor) -> Any:
    return _WholeGradient.apply(output.detach(), table.weight, table.num_embeddings)  # type: ignore[no-untyped-call]


class _WholeGradient(torch.autograd.Function):
    """DTensor gives every rank all the rows of a split embedding's gradient.

    They count in the peak. The table of layers shows only the rank's own.
    """

    @staticmethod
    def forward(context: Any, output: torch.Tensor, own: torch.Tensor, rows: int) -> torch.Tensor:
        context.rows, context.own = rows, len(own)
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        whole = gradient.new_empty(context.rows, gradient.shape[-1])
        return None, whole[: context.own], None


class _Gathered(torch.autograd.Function):
    """Every rank's part of an output. They arrive in one buffer, and are joined in another."""

    @staticmethod
    def forward(context: Any, part: torch.Tensor, width: int) -> torch.Tensor:
        context.width = part.shape[-1]
        return part.new_empty(*part.shape[:-1], width).clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient[..., : context.width].contiguous(), None
