"""`linear_divergence`.

For a sum, the forward also computes the gradients while it has each chunk's logits, and the
backward only scales them. Otherwise the backward computes the logits again.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.class_shards import WHOLE
from ..._core.launch import kernel
from ..._core.operator import Operator, Tensors
from ..._core.routing import backward_route, needs_gradient
from ..._core.tensors import check_choice, check_shape, in_kernel_type, number, per_row
from ..cross_entropy.operator import new_loss
from ..head import epilogue
from ..head.call import checked_head, flattened
from ..head.products import (
    Gradients,
    Head,
    HeadSettings,
    early_gradients,
    fake_gradients,
    in_own_dtypes,
    new_gradients,
    sweep,
)
from ..rescale import rescaled
from .of_logits import (
    KERNEL,
    Definition,
    check_classes,
    check_with_student,
    checked_definition,
    checked_mask,
    constant,
    definition_fields,
    in_torch,
)

# The forward cannot know the loss scale, without which much of an f16 gradient would underflow, so
# it applies this one.
_F16_SCALE: Final = 2.0**6
_TENSORS: Final = ("input", "weight", "bias")


def linear_divergence(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    divisor: Tensor | float | None = None,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    chunk_rows: int | None = None,
) -> Tensor:
    """The `divergence` of each side's `linear(input, weight, bias) * logit_scale`, holding the
    logits of only one chunk of tokens at a time.

    Args:
        student_input: `[..., width]`. The teacher's may have another width, and another dtype.
        student_weight: `[classes, width]`.
        reduction: `"mean"` is over the rows that `mask` leaves, and NaN with a gradient of zeros if
            there are none. The others are `"sum"` and `"none"`.
        divisor: Divides a sum: a number, or a tensor of one.
        chunk_rows: The number of tokens in a chunk. It changes only rounding, time and memory.
    """
    definition = checked_definition(beta, temperature, student_softcap, teacher_softcap)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if divisor is not None and reduction != "sum":
        raise ValueError("only a sum has a `divisor`")
    student = _checked(
        "student", student_input, student_weight, student_bias, student_logit_scale, chunk_rows
    )
    teacher = _checked(
        "teacher", teacher_input, teacher_weight, teacher_bias, teacher_logit_scale, None
    )
    shape = student_input.shape[:-1]
    check_classes(student_weight.shape[0], teacher_weight.shape[0])
    check_shape("teacher_input", teacher_input, (*shape, teacher_input.shape[-1]))
    check_with_student("teacher_input", teacher_input, student_input)

    mask, student = checked_mask(mask, student_input), flattened(student)
    if mask is not None:
        mask = mask.reshape(-1)
        if needs_gradient(student_weight):
            # A NaN in a masked row would reach the weight's gradient, though multiplied by 0.
            student = student._replace(input=student.input.masked_fill(mask[:, None] == 0, 0))
    if reduction == "mean":
        divisor = student.input.shape[0] if mask is None else mask.sum()
    if isinstance(divisor, Tensor):
        divisor = divisor.reshape(()).to(student_input.device, torch.float32)
    elif divisor is not None:
        count = divisor if reduction == "mean" else number("divisor", divisor)
        divisor = torch.full((), count, dtype=torch.float32, device=student_input.device)

    is_sum, early, learnt = reduction != "none", 0, needs_gradient(divisor)
    # The reverse KL's gradient grows with `ln(q / p)`, so no fixed scale keeps it within f16.
    is_bounded = definition.beta != 1 or student.settings.dtype is not torch.float16
    for place, each in enumerate(student[:3]):
        if is_sum and is_bounded and needs_gradient(each):
            early += 1 << place
    is_in_epilogue = all(
        epilogue.takes(head, WHOLE) and (cap or 0) <= epilogue.LARGEST_CAP
        for head, cap in zip((student, teacher), definition[2:], strict=True)
    )
    call = _Call(student.settings, *teacher.settings[:2], definition, is_sum, early, is_in_epilogue)
    constants = [None if each is None else constant(each) for each in flattened(teacher)[:3]]
    inputs = *student[:3], *constants, mask, None if learnt else divisor
    result: Tensor = _LINEAR_DIVERGENCE(call, *inputs)[0]
    if learnt and divisor is not None:
        return result / divisor
    return result if is_sum else result.reshape(shape)


def _checked(side: str, *arguments: Any) -> Head:
    try:
        return checked_head(*arguments)
    except (TypeError, ValueError) as error:
        message = str(error).replace("`linear_", "`")
        for name in (*_TENSORS, "logit_scale"):
            message = message.replace(f"`{name}`", f"`{side}_{name}`")
        raise type(error)(message) from None


class _Call(NamedTuple):
    student: HeadSettings
    teacher_dtype: torch.dtype
    teacher_scale: float
    definition: Definition
    is_sum: bool  # A mean is a sum with a divisor.
    early: int  # a bit for each of the student's tensors whose gradient the forward computes
    is_in_epilogue: bool


def _fields(call: _Call) -> dict[str, Any]:
    fields = {**epilogue.head_fields(call.student), **definition_fields(call.definition)}
    return {**fields, "teacher_logit_scale": call.teacher_scale}


_DIVERGENCE: Final = kernel(
    "LinearDivergence",
    "input weight bias teacher_input teacher_weight teacher_bias mask upstream -> "
    "divergence dinput dweight dbias",
    _fields,
)


class LinearDivergence(Operator):
    name, settings_type, results = "linear_divergence", _Call, ("divergence",)
    inputs = *_TENSORS, *(f"teacher_{name}" for name in _TENSORS), "mask", "divisor"
    # The early gradients lack the factor.
    statistics = *(f"early_{name}" for name in _TENSORS), "factor"

    def takes(self, _call: _Call, _input: Tensor, weight: Tensor, *others: Any) -> bool:
        return weight.numel() != 0 and others[2].numel() != 0

    def forward(self, call: _Call, _with_statistics: bool, *inputs: Any) -> Tensors:
        (student, teacher), (mask, divisor) = _heads(call, inputs), inputs[6:]
        values, gradients = per_row(student.input, 1), _early_gradients(call, student)
        scale = factor = None
        if call.early:
            scale, factor = _share(values.new_ones(()), divisor), values.new_ones(())
            if call.student.dtype == torch.float16:
                own = _F16_SCALE * call.definition.temperature
                scale, factor = values.new_full((), own), scale / own
        _compare(call, (student, teacher), mask, scale, values, gradients)
        return _reduced(call, values, divisor), *gradients[:3], factor

    def fake_forward(self, call: _Call, _with_statistics: bool, *inputs: Any) -> Tensors:
        student, _ = _heads(call, inputs)
        result = new_loss(student.input, "sum" if call.is_sum else "none")
        factor = new_loss(student.input, "sum") if call.early else None
        return result, *_early_gradients(call, student)[:3], factor

    def gradients(
        self, settings: Any, needed: Sequence[bool], saved: Tensors, upstream: Tensors
    ) -> Tensors:
        early, factor = saved[8:11], saved[11]
        is_lacking = any(needed[place] and early[place] is None for place in range(3))
        if is_lacking or backward_route(upstream[0], *saved[:3]) == "torch":
            return Operator.gradients(self, settings, needed, saved, upstream)
        factor = upstream[0] * factor
        return [
            rescaled(early[place], factor, saved[place].dtype) if is_needed else None
            for place, is_needed in enumerate(needed)
        ]

    def backward(self, call: _Call, needed: Sequence[bool], *tensors: Any) -> Tensors:
        (student, teacher), (mask, divisor) = _heads(call, tensors), tensors[6:8]
        upstream = _share(tensors[-1], divisor).contiguous()
        room = epilogue.new_gradients if call.is_in_epilogue else new_gradients
        gradients = room(student, [*needed[:3], False, False])
        _compare(call, (student, teacher), mask, upstream, per_row(student.input, 1), gradients)
        return *in_own_dtypes(student, gradients), None, None, None

    def fake_backward(self, _call: _Call, needed: Sequence[bool], *tensors: Any) -> Tensors:
        return fake_gradients(needed, tensors)

    def in_torch(self, call: _Call, *inputs: Any) -> Tensors:
        (student, teacher), (mask, divisor) = _heads(call, inputs), inputs[6:]
        values = in_torch(call.definition, student.whole_logits(), teacher.whole_logits(), mask)
        return (_reduced(call, values, divisor),)


def _heads(call: _Call, inputs: Tensors) -> tuple[Head, Head]:
    teacher = HeadSettings(call.teacher_dtype, call.teacher_scale, None)
    return (
        Head._make([*inputs[:3], None, None, call.student]),
        Head._make([*inputs[3:6], None, None, teacher]),
    )


def _compare(
    call: _Call,
    heads: tuple[Head, Head],
    mask: Tensor | None,
    upstream: Tensor | None,
    values: Tensor,
    gradients: Gradients,
) -> None:
    """Fills `values`, and with an `upstream` the student's `gradients`."""
    student, teacher = heads
    if call.is_in_epilogue:
        both = *epilogue.operands_of(student), *epilogue.operands_of(teacher)
        _DIVERGENCE(call, *both, mask, upstream, values, *gradients[:3])
        return
    # Its weight is cast once, and it takes each of the student's chunks whole.
    settings = teacher.settings._replace(chunk_rows=len(values))
    teacher = teacher._replace(weight=teacher.weight.to(settings.dtype), settings=settings)

    def visit(rows: slice, logits: Tensor) -> None:
        operands = [it if it is None or it.dim() == 0 else it[rows] for it in (mask, upstream)]
        gradient = None if upstream is None else logits

        def compare(_: slice, taught: Tensor) -> None:
            taught = in_kernel_type("teacher", taught, logits.dtype)
            KERNEL(call.definition, logits, taught, *operands, values[rows], gradient)

        sweep(teacher._replace(input=teacher.input[rows]), compare)

    sweep(student, visit, gradients)


def _early_gradients(call: _Call, student: Head) -> Gradients:
    wanted = [bool(call.early >> place & 1) for place in range(5)]
    return (epilogue.new_gradients if call.is_in_epilogue else early_gradients)(student, wanted)


def _reduced(call: _Call, values: Tensor, divisor: Tensor | None) -> Tensor:
    result = values.sum() if call.is_sum else values
    return result if divisor is None else result / divisor


def _share(upstream: Tensor, divisor: Tensor | None) -> Tensor:
    """A mean over no row has a gradient of zeros."""
    return upstream if divisor is None else (upstream / divisor).where(divisor != 0, 0.0)


_LINEAR_DIVERGENCE: Final = LinearDivergence()
