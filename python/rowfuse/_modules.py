"""Modules with the arguments and state dicts of their namesakes in PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ._core.interception import is_pytorch_intact, obstacle
from ._core.tensors import check_shape, number
from ._ops.cross_entropy import cross_entropy
from ._ops.head import linear_cross_entropy
from ._ops.norm import USUAL_NORM, Rounding, layer_norm, rms_norm

# `torch.fx` records these calls whole, as it does PyTorch's modules.
torch.fx.wrap("cross_entropy")
torch.fx.wrap("layer_norm")
torch.fx.wrap("linear_cross_entropy")
torch.fx.wrap("rms_norm")


class LaunchOptions:
    """The defaults, which also serve a module that was not built by our constructors."""

    batch_invariant: bool = False
    sm_margin: int = 0


class RMSNorm(nn.RMSNorm, LaunchOptions):
    """`torch.nn.RMSNorm`, with the keywords of `rms_norm`. `bias=True` adds a learned bias."""

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = False,
        weight_offset: float = 0.0,
        rounding: Rounding = "single",
        batch_invariant: bool = False,
        sm_margin: int = 0,
    ) -> None:
        # The base class resets the parameters, which reads these.
        self.bias: nn.Parameter | None = None
        self.weight_offset = weight_offset
        self.rounding = rounding
        self.batch_invariant = batch_invariant
        self.sm_margin = sm_margin
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        if bias and elementwise_affine:
            self.bias = nn.Parameter(torch.zeros_like(self.weight))

    def reset_parameters(self) -> None:
        _reset(self)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """The norm, or with `residual` the pair of the norm and the sum."""
        if residual is None and _is_left_to_pytorch(self, x):
            return super().forward(x)
        y = None if is_dynamo_compiling() else USUAL_NORM.of_module(self, False, x, residual)
        if y is not None:
            return y
        return rms_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.eps,
            bias=self.bias,
            residual=residual,
            weight_offset=self.weight_offset,
            rounding=self.rounding,
            batch_invariant=self.batch_invariant,
            sm_margin=self.sm_margin,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + _options_repr(self)


class LayerNorm(nn.LayerNorm, LaunchOptions):
    """`torch.nn.LayerNorm`, with the keywords of `layer_norm`."""

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        rounding: Rounding = "single",
        batch_invariant: bool = False,
        sm_margin: int = 0,
    ) -> None:
        # The base class resets the parameters, which reads these.
        self.weight_offset = weight_offset
        self.rounding = rounding
        self.batch_invariant = batch_invariant
        self.sm_margin = sm_margin
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)

    def reset_parameters(self) -> None:
        _reset(self)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        """The norm, or with `residual` the pair of the norm and the sum."""
        if residual is None and _is_left_to_pytorch(self, input):
            return super().forward(input)
        y = None if is_dynamo_compiling() else USUAL_NORM.of_module(self, True, input, residual)
        if y is not None:
            return y
        return layer_norm(
            input,
            self.normalized_shape,
            self.weight,
            self.bias,
            self.eps,
            residual=residual,
            weight_offset=self.weight_offset,
            rounding=self.rounding,
            batch_invariant=self.batch_invariant,
            sm_margin=self.sm_margin,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + _options_repr(self)


class CrossEntropyLoss(nn.CrossEntropyLoss, LaunchOptions):
    """`torch.nn.CrossEntropyLoss`, with the keywords of `cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        z_loss: float = 0.0,
        softcap: float | None = None,
        inplace: bool = False,
        batch_invariant: bool = False,
        sm_margin: int = 0,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.z_loss = z_loss
        self.softcap = softcap
        self.inplace = inplace
        self.batch_invariant = batch_invariant
        self.sm_margin = sm_margin

    def forward(self, input: Tensor, target: Tensor, bad_target: Tensor | None = None) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
            inplace=self.inplace,
            bad_target=bad_target,
            batch_invariant=self.batch_invariant,
            sm_margin=self.sm_margin,
        )


class LinearCrossEntropyLoss(nn.Module):
    """A head, `linear`, and its loss, with the keywords of `linear_cross_entropy`.

    It reads the parameters of `linear`. If a call of that would do more, as with hooks, pruning or
    an adapter, it is called, and then all the logits exist.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        chunk_rows: int | None = None,
        skip_ignored: bool = False,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.softcap = softcap
        self.logit_scale = logit_scale
        self.chunk_rows = chunk_rows
        self.skip_ignored = skip_ignored

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        is_linear = type(self.linear).forward is nn.Linear.forward and is_pytorch_intact()
        if not is_linear or obstacle(self.linear):
            return self._loss_of_logits(self.linear(input), target)
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            chunk_rows=self.chunk_rows,
            skip_ignored=self.skip_ignored,
        )

    def _loss_of_logits(self, logits: Tensor, target: Tensor) -> Tensor:
        scale, shape = number("logit_scale", self.logit_scale), logits.shape[:-1]
        check_shape("target", target, logits.shape if target.is_floating_point() else shape)
        loss = cross_entropy(
            (logits if scale == 1 else logits * scale).reshape(shape.numel(), logits.shape[-1]),
            target.reshape(shape.numel(), *target.shape[len(shape) :]),
            self.weight,
            ignore_index=-100 if self.ignore_index is None else self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
        )
        return loss.reshape(shape) if self.reduction == "none" else loss


def _is_left_to_pytorch(norm: nn.Module, x: Tensor) -> bool:
    """A norm that `patch` made of one of PyTorch's has a test of whether to stand in for it."""
    test = norm.__dict__.get("_is_left_to_pytorch")
    return test is not None and test(norm, x)


def _reset(norm: RMSNorm | LayerNorm) -> None:
    """Makes the weight and bias change nothing."""
    if norm.weight is not None:
        nn.init.constant_(norm.weight, 1.0 - norm.weight_offset)
    if norm.bias is not None:
        nn.init.zeros_(norm.bias)


def _options_repr(norm: RMSNorm | LayerNorm) -> str:
    return f", weight_offset={norm.weight_offset}, rounding={norm.rounding!r}"
