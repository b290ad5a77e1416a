"""Chooses who runs a call: the kernels directly, the kernels as operators, or PyTorch."""

import os
from typing import Final, Literal

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._native import directness, is_watched as is_watched

SIMULATE: Final = os.environ.get("ROWFUSE_SIM", "") not in ("", "0")
DEVICE_TYPES: Final = ("cuda", "cpu") if SIMULATE else ("cuda",)
DTYPES: Final = (torch.bfloat16, torch.float32, torch.float16)

Route = Literal["direct", "operator", "torch"]
# What `directness` says of a direct call that needs no node, and of one that does.
UNRECORDED: Final = 1
RECORDED: Final = 2


def route(input: Tensor, *others: Tensor | None) -> Route:
    """The cheapest route that hides nothing from whatever is watching the call."""
    if not is_dynamo_compiling() and directness((input, *others), SIMULATE):
        return "direct"
    if not (input.is_cuda or (SIMULATE and input.is_cpu)):
        return "torch"
    if input.dtype not in DTYPES or input.is_nested:
        return "torch"
    fake = False
    for tensor in (input, *others):
        if tensor is None or (kind := type(tensor)) is Tensor or kind is torch.nn.Parameter:
            continue
        if kind is not FakeTensor and kind is not FunctionalTensor and not is_on_its_way(tensor):
            # A subclass such as DTensor has rules for PyTorch's operators, and none for ours.
            return "torch"
        fake = True
    if not (fake or torch.compiler.is_compiling() or is_watched()):
        for tensor in (input, *others):
            # The dispatcher applies a negation that a view has put off, and gives memory to zeros
            # that autograd has only promised.
            if tensor is not None and (tensor.is_neg() or tensor._is_zerotensor()):
                return "operator"
        return "direct"
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    # TorchScript cannot record an absent result, and its programs run where this package is not.
    is_traced = not is_dynamo_compiling() and torch._C._is_tracing()
    return "torch" if transformed or is_traced else "operator"


def is_on_its_way(tensor: Tensor) -> bool:
    """Whether it is the result of a collective, which any operator waits for."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def backward_route(gradient: Tensor, *others: Tensor | None) -> Route:
    """As `route`. Only PyTorch can record a backward for a second one, or batch it."""
    if torch.is_grad_enabled():
        return "torch"
    if not is_dynamo_compiling() and directness((gradient, *others), SIMULATE):
        return "direct"
    chosen = route(gradient, *others)
    if chosen == "direct" and torch._C._functorch.is_legacy_batchedtensor(gradient):
        return "torch"
    return chosen


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def cannot_be_saved(x: Tensor) -> bool:
    """Whether autograd would refuse to keep it, as it does what was made in inference mode."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and x.is_inference()
