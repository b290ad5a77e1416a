"""TRL's `GKDTrainer`, whose loss is a divergence between the logits of two models.

Its own `compute_loss` runs on a copy of the trainer, whose models only note how they were called.
When it asks for the divergence, they run as far as their heads.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, Final, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .._ops.divergence import linear_divergence
from .seams import Seams, comes_from, overriding

# No scale, cap or cast to 16 bits leaves all of these as they are.
_WITNESSES: Final = (-1e9, 1 + 2**-20, 1e9)
_ROWS_ONLY: Final = "TRL uses the logits in a way that we do not know"


class NeedsLogits(Exception):
    """Its message is the reason."""


class Logits(NamedTuple):
    """Some rows of the logits that a call would give."""

    call: Callable[[], Any]
    model: nn.Module
    slices: tuple[tuple[slice, ...], ...] = ()

    def rows_of(self, hidden: Tensor) -> Tensor:
        for index in self.slices:
            hidden = hidden[index]
        return hidden


class Pending:
    """Stands for a tensor of logits, and can only be sliced."""

    def __init__(self, logits: Logits) -> None:
        self.logits = logits

    def __getitem__(self, index: Any) -> "Pending":
        is_rows = isinstance(index, tuple) and all(isinstance(each, slice) for each in index)
        if not is_rows or index[2:] not in ((), (slice(None),)):
            raise NeedsLogits(_ROWS_ONLY)
        return Pending(self.logits._replace(slices=(*self.logits.slices, index)))

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsLogits(_ROWS_ONLY)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsLogits(_ROWS_ONLY)


class Noting:
    """Stands for a model."""

    def __init__(self, wrapped: nn.Module, accelerator: Any) -> None:
        self._wrapped, self._model = wrapped, accelerator.unwrap_model(wrapped)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = partial(self._wrapped, *args, **kwargs)
        return SimpleNamespace(logits=Pending(Logits(call, self._model)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


def fuse(trainer: Any, seams: Seams) -> str:
    for name in ("compute_loss", "generalized_jsd_loss"):
        if not comes_from("trl", trainer, name):
            return f"it has a `{name}` of its own"
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return "the teacher's head is whole only during the teacher's own forward"
    if trainer.args.torch_compile or trainer.args.n_gpu > 1:
        return "its model is compiled, or copied by `DataParallel`"
    obstacle = ""

    def compute_loss(
        own: Callable[..., Any], model: Any, inputs: Any, return_outputs: bool = False, **rest: Any
    ) -> Any:
        nonlocal obstacle
        reason = "the caller asked for the logits" if return_outputs else obstacle
        if not reason:
            stand_in = copy.copy(trainer)
            stand_in.teacher_model = Noting(trainer.teacher_model, trainer.accelerator)
            stand_in.generalized_jsd_loss = _divergence
            student = Noting(model, trainer.accelerator)
            try:
                loss = type(trainer).compute_loss(stand_in, student, inputs, **rest)
            except NeedsLogits as error:
                reason = obstacle = str(error)
            else:
                seams.tally[""] += 1
                return loss
        seams.tally[reason] += 1
        return own(model, inputs, return_outputs, **rest)

    seams.wrap(trainer, "compute_loss", compute_loss)
    return ""


def _divergence(
    student_logits: Pending,
    teacher_logits: Pending,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    num_items_in_batch: Tensor | int | None = None,
    **unknown: object,
) -> Tensor:
    if labels is None or unknown:
        raise NeedsLogits(_ROWS_ONLY)
    counts = labels != -100
    teacher: list[Any] = []

    def keep(hidden: Tensor, head: nn.Linear) -> Tensor:
        teacher.extend((hidden[counts.to(hidden.device)], head.weight, head.bias))
        return hidden.new_zeros(())

    # This runs inside the student's forward, where DDP expects every parameter to be used.
    def total(hidden: Tensor, head: nn.Linear) -> Tensor:
        if teacher[0].device != hidden.device:
            raise NeedsLogits("the two heads are on different devices")
        return linear_divergence(
            hidden[counts.to(hidden.device)],
            head.weight,
            *teacher[:2],
            student_bias=head.bias,
            teacher_bias=teacher[2],
            beta=beta,
            temperature=temperature,
            reduction="sum",
        )

    with torch.no_grad():
        _in_place_of_the_head(teacher_logits.logits, keep)
    loss = _in_place_of_the_head(student_logits.logits, total)
    count = counts.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    return loss / torch.as_tensor(count, device=loss.device)


def _in_place_of_the_head(logits: Logits, use: Callable[[Tensor, nn.Linear], Tensor]) -> Tensor:
    """Makes the call, with a head that gives only the number that `use` makes of its rows. That
    stands for the logits only if the model returns what its head gave, so each call checks it."""
    head = logits.model.get_output_embeddings()  # type: ignore[operator]
    # PEFT's `modules_to_save` holds several, and calls one.
    linears = [each for each in (head.modules() if head else ()) if isinstance(each, nn.Linear)]
    if not linears or not all(map(_is_plain, linears)):
        raise NeedsLogits("a head is not a plain Linear")
    changed = NeedsLogits("a model changes what its head's Linear gives")
    given: list[Tensor] = []

    def forward(linear: nn.Linear, input: Tensor) -> Tensor:
        if given or input.dim() != 3:
            raise changed
        value = use(logits.rows_of(input), linear).float().reshape(1)
        given.append(torch.cat([value, value.new_tensor(_WITNESSES)]).view(1, 1, -1))
        return given[0].clone()

    with ExitStack() as stack:
        for linear in linears:
            stack.enter_context(overriding(linear, "forward", partial(forward, linear)))
        try:
            found: Tensor = logits.call().logits
        except (RuntimeError, IndexError) as error:
            if given:
                raise changed from error
            raise
    if not given or found.shape != given[0].shape:
        raise changed
    if not torch.equal(found[..., 1:].float(), given[0][..., 1:]):
        raise changed
    return found[0, 0, 0]


def _is_plain(linear: nn.Linear) -> bool:
    hooks = linear._forward_hooks, linear._backward_hooks, linear._backward_pre_hooks
    is_own = comes_from("torch", linear, "forward") and type(linear.weight) is nn.Parameter
    return is_own and not any(hooks)
