"""How many floating-point operations a matrix product or an attention op needs, by its shapes."""

import math
from collections.abc import Container
from typing import Any, NamedTuple

# Where the two matrices are among the inputs.
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}


class _Attention(NamedTuple):
    causal_at: int  # among the inputs
    heads_first: bool = True  # as [batch, heads, tokens, size]; otherwise tokens come before heads


_SDPA = "_scaled_dot_product"
_ATTENTION = {
    "scaled_dot_product_attention": _Attention(5),
    f"{_SDPA}_flash_attention": _Attention(4),
    f"{_SDPA}_flash_attention_backward": _Attention(11),
    f"{_SDPA}_flash_attention_for_cpu": _Attention(4),
    f"{_SDPA}_flash_attention_for_cpu_backward": _Attention(7),
    f"{_SDPA}_efficient_attention": _Attention(6),
    f"{_SDPA}_efficient_attention_backward": _Attention(11),
    f"{_SDPA}_cudnn_attention": _Attention(6),
    f"{_SDPA}_cudnn_attention_backward": _Attention(14),
    "_cudnn_attention_forward": _Attention(10),
    "_cudnn_attention_backward": _Attention(14),
    "_flash_attention_forward": _Attention(8, heads_first=False),
    "_flash_attention_backward": _Attention(11, heads_first=False),
    "_efficient_attention_forward": _Attention(9, heads_first=False),
    "_efficient_attention_backward": _Attention(14, heads_first=False),
}
_IS_CAUSAL = {"True": True, "1": True, "2": True, "False": False, "0": False}


def is_attention(op: str) -> bool:
    return op.removeprefix("aten::") in _ATTENTION


def causal_in(op: str, concrete_inputs: object) -> bool | None:
    known = _ATTENTION.get(op.removeprefix("aten::"))
    if not known or not isinstance(concrete_inputs, list):
        return None
    return next(
        (_IS_CAUSAL.get(str(value)) for value in concrete_inputs[known.causal_at :][:1]), None
    )


def tensors(dims: list[Any], first: int, count: int, ranks: Container[int]) -> list[list[int]]:
    """Empty unless there are that many, each with one of these numbers of dimensions."""
    own = dims[first : first + count]
    fits = len(own) == count and all(
        isinstance(shape, list)
        and len(shape) in ranks
        and all(type(size) is int and 0 <= size < 1 << 40 for size in shape)
        for shape in own
    )
    return own if fits else []


def flops_of(op: str, dims: list[Any], causal: bool | None) -> int | None:
    """Of one call, with a multiply and an add as two. None for any other op."""
    name = op.removeprefix("aten::")
    if name in _PRODUCTS and (matrices := tensors(dims, _PRODUCTS[name], 2, (2, 3))):
        return 2 * math.prod(matrices[0]) * matrices[1][-1]
    is_backward = name.endswith("backward")  # whose first input is the gradient
    if name not in _ATTENTION or not (inputs := tensors(dims, int(is_backward), 3, (4,))):
        return None
    query, key, value = inputs
    at = 2 if _ATTENTION[name].heads_first else 1
    scores = math.prod(query[:3]) * key[at]
    # Backward computes the scores again, and then four gradients.
    flops = 2 * scores * (3 * query[3] + 2 * value[3] if is_backward else query[3] + value[3])
    return flops // 2 if causal and query[at] == key[at] else flops
