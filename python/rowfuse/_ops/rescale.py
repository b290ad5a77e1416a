"""Applies an upstream gradient to a gradient that was computed ahead of it."""

from typing import Final

import torch
from torch import Tensor

from .._core.autograd import keeps_graph
from .._core.launch import kernel
from .._core.routing import DTYPES, backward_route

_RESCALE: Final = kernel("Rescale", "x factor -> y", lambda _: {})


def rescaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded once. In the graph's last backward, `gradient` is overwritten."""
    if backward_route(factor, gradient) != "direct":
        # With a dimension, the factor makes the product f32. Without, a GPU would first round it.
        return (gradient * factor[(None,) * gradient.dim()]).to(dtype)
    is_spare = gradient.dtype is dtype and not keeps_graph()
    out = gradient.detach() if is_spare else torch.empty_like(gradient, dtype=dtype)
    if dtype in DTYPES and gradient.dtype in (dtype, torch.float32) and gradient.numel():
        # PyTorch's product of two dtypes has no wide accesses.
        _RESCALE((), gradient, factor.float(), out)
        return out
    return torch.mul(gradient, factor[(None,) * gradient.dim()], out=out)
