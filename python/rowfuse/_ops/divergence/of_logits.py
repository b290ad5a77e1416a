"""`divergence`. The classes are the last dimension of the logits."""

import math
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ..._core.launch import kernel
from ..._core.operator import Operator, Tensors
from ..._core.routing import cannot_be_saved
from ..._core.tensors import (
    accumulator,
    check_has_memory,
    check_is_float,
    check_shape,
    dense_like,
    in_kernel_type,
    number,
    per_row,
)
from ..cross_entropy.settings import positive

# Below this, a probability is 0 even in f64. A bound keeps infinities out of the gradient.
_LEAST_LOG: Final = -1000.0


class Definition(NamedTuple):
    beta: float
    temperature: float
    student_softcap: float | None
    teacher_softcap: float | None


def definition_fields(definition: Definition) -> dict[str, Any]:
    fields = definition._asdict()
    if 0 < definition.beta < 1:
        # In f32 it must not round to either end, where the divergence jumps from 0 to a KL.
        fields["beta"] = min(max(definition.beta, 2.0**-100), 1 - 2.0**-24)
    return {"definition": fields}


KERNEL: Final = kernel(
    "Divergence", "student teacher mask upstream -> divergence gradient", definition_fields
)


def divergence(
    student: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
) -> Tensor:
    """For each row of logits, how far the student's softmax q is from the teacher's p, in nats.

    The result is float32, and only the student gets a gradient.

    Args:
        beta: 0 is KL(p, q), and 1 is KL(q, p). Between them it is
            `beta * KL(p, m) + (1 - beta) * KL(q, m)`, with `m = beta * p + (1 - beta) * q`.
        temperature: Divides both sides' logits, after their softcaps. No factor makes up for it.
        mask: A bool or an integer for each row. Where it is 0, so are the result and the gradient,
            whatever the row holds.
    """
    definition = checked_definition(beta, temperature, student_softcap, teacher_softcap)
    for name, logits in (("student", student), ("teacher", teacher)):
        check_is_float(name, logits)
        if logits.dim() == 0:
            raise ValueError(f"`{name}` has no classes")
    check_classes(student.shape[-1], teacher.shape[-1])
    check_shape("teacher", teacher, student.shape)
    check_with_student("teacher", teacher, student)
    teacher = in_kernel_type("teacher", constant(teacher), student.dtype)
    values: Tensor = _DIVERGENCE(definition, student, teacher, checked_mask(mask, student))[0]
    return values


def checked_definition(
    beta: float, temperature: float, student_softcap: float | None, teacher_softcap: float | None
) -> Definition:
    if not 0 <= (beta := number("beta", beta)) <= 1:
        raise ValueError(f"`beta` is {beta}, but must be from 0 to 1")
    return Definition(
        beta,
        positive("temperature", temperature),
        None if student_softcap is None else positive("student_softcap", student_softcap),
        None if teacher_softcap is None else positive("teacher_softcap", teacher_softcap),
    )


def check_classes(student: int, teacher: int) -> None:
    if student != teacher:
        raise ValueError(f"the student has {student} classes, but the teacher has {teacher}")
    if student == 0:
        raise ValueError("the student and the teacher have no classes")


def check_with_student(name: str, tensor: Tensor, student: Tensor) -> None:
    if tensor.device != student.device:
        raise ValueError(f"`{name}` is on {tensor.device}, but the student is on {student.device}")
    check_has_memory(name, tensor)


def checked_mask(mask: Tensor | None, student: Tensor) -> Tensor | None:
    """As the kernel takes it: 0 or 1 in int32, for each row of `student`."""
    if mask is None:
        return None
    check_shape("mask", mask, student.shape[:-1])
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(f"`mask` has dtype {mask.dtype}, but must have bool or an integer")
    check_with_student("mask", mask, student)
    return mask.bool().int().contiguous()


def constant(tensor: Tensor) -> Tensor:
    """A tensor of the teacher's, which may have run in inference mode."""
    return tensor.clone() if cannot_be_saved(tensor) else tensor.detach()


def in_torch(
    definition: Definition, student: Tensor, teacher: Tensor, mask: Tensor | None
) -> Tensor:
    beta, temperature, student_softcap, teacher_softcap = definition

    def log_softmax(logits: Tensor, softcap: float | None) -> Tensor:
        scores = logits.to(accumulator(student.dtype))
        if mask is not None:
            scores = scores.masked_fill(mask.unsqueeze(-1) == 0, 0)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        return torch.log_softmax(scores / temperature, -1)

    log_q, log_p = log_softmax(student, student_softcap), log_softmax(teacher, teacher_softcap)
    if beta == 0:
        values = _kl(log_p, log_q)
    elif beta == 1:
        values = _kl(log_q, log_p)
    else:
        log_m = torch.logaddexp(
            log_p.clamp(min=_LEAST_LOG) + math.log(beta),
            log_q.clamp(min=_LEAST_LOG) + math.log(1 - beta),
        )
        values = beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)
    return values if mask is None else values.masked_fill(mask == 0, 0)


def _kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    a = log_a.exp()
    return (a * (log_a - log_b).masked_fill(a == 0, 0)).sum(-1)


class Divergence(Operator):
    name, settings_type = "divergence", Definition
    inputs, results = ("student", "teacher", "mask"), ("divergence",)

    def forward(self, definition: Definition, _with_statistics: bool, *inputs: Any) -> Tensors:
        values = per_row(inputs[0], 1)
        KERNEL(definition, *inputs, divergence=values)
        return (values,)

    def backward(self, definition: Definition, _needed: Any, *tensors: Any) -> Tensors:
        values, gradient = per_row(tensors[0], 1), dense_like(tensors[0])
        KERNEL(definition, *tensors, divergence=values, gradient=gradient)
        return gradient, None, None

    def in_torch(self, definition: Definition, *inputs: Any) -> Tensors:
        return (in_torch(definition, *inputs),)


_DIVERGENCE: Final = Divergence()
