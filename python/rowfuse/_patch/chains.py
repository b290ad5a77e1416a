"""The lazy values of a layer, and the kernels in which each absorbs the ones before it.

    add, norm              the add runs in the norm
    norm, mul, add         a modulated norm
    activation, mul        `glu`
    norm or glu, linears   one autograd node, which makes their input again in the backward

Each value can also compute itself as the model's code would have, and does when it must.
"""

from typing import Any, Final

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from .._core.routing import DTYPES, SIMULATE
from .._core.sharding import has_kernels
from .._ops import glu, linears, norm
from .._ops.glu import GluSettings
from .lazy import ADDED, LAZY, Half, Lazy, View, force, is_private, peek
from .norms import forward as norms
from .norms.forward import NO_KERNELS, Operands

_PLAIN: Final = Tensor, nn.Parameter
_PLAIN_OR_NONE: Final = {*_PLAIN, type(None)}
_SHARED: Final = "something else reads a value on the way"


def is_plain(tensor: Any) -> bool:
    """Whether an autograd node of ours can give it straight to a kernel."""
    return (
        type(tensor) in _PLAIN
        and (tensor.is_cuda or (SIMULATE and tensor.is_cpu))
        and tensor.dtype in DTYPES
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.layout is torch.strided
        and tensor.ndim > 0
        and 0 not in tensor.shape
    )


class Sum(Lazy):
    def compute(self) -> Any:
        left, right = self.terms()
        return left + right

    def terms(self) -> tuple[Any, Any]:
        left, right = self.operands
        if type(left) is Sum:
            # The branch may absorb the residual's own add.
            right = force(right)
        return self.scope.run.as_passed(force(left), force(right))

    def like(self, with_dtype: bool) -> Any:
        left, right = (peek(each, True) for each in self.operands)
        return left if (left.shape, left.dtype) == (right.shape, right.dtype) else self.get()


class Normed(Lazy):
    """Its operands are the input and the norm."""

    can_outwait_a_linear = True

    def __init__(self, scope: Any, source: Any, module: nn.Module) -> None:
        super().__init__(scope, source, module)
        while type(source) is View and source.is_only_for(1):
            source = source.operands[0]
        # Then nothing else can write to it.
        self.owns_input = type(source) is not Half and is_private(source)

    def compute(self) -> Any:
        source, module = self.operands
        if found := self.with_sum(may_narrow=False):
            x, residual, operands = found
            y, total = norms.follow(operands, x, residual)
            self.ran(total)
            return y
        if lone := self.alone():
            x, operands = lone
            # A later add of x may then leave its gradient to this node.
            if x.requires_grad and not self.owns_input and operands.plan in ("single", "llama"):
                if results := self.lead([], x.dtype, x, None, operands):
                    return results[0]
            if not operands.copies_input:
                self.ran()
                return norms.follow(operands, x)[0]
        return module.forward(force(source))

    def lead(
        self, projections: Any, dtype: torch.dtype, x: Tensor, residual: Any, operands: Operands
    ) -> Any:
        """The results of one node for it and those linears, or None."""
        run, inputs = self.scope.run, (x, residual, operands.weight, operands.bias)
        if (
            not run.has_nodes
            or not is_plain(x)
            or (residual is not None and not is_plain(residual))
        ):
            return None
        if not {type(operands.weight), type(operands.bias)} <= _PLAIN_OR_NONE:
            return None
        how = dtype, run.is_checkpointed, operands.copies_input
        results = linears.project(operands.settings, inputs, projections, *how)
        passed = results[len(projections) or 1]
        self.ran(None if residual is None else passed)
        if residual is None and x.requires_grad:
            run.pass_on(x, passed, self.scope.site)
        return results

    def like(self, with_dtype: bool) -> Any:
        source, module = self.operands
        x = peek(source, with_dtype)
        if with_dtype:
            found = norms.operands(module, x, x.dtype)
            if isinstance(found, str) or found.result_dtype(x.dtype) is not x.dtype:
                return self.get()
        return x

    def with_sum(self, may_narrow: bool) -> tuple[Tensor, Any, Operands] | None:
        """The kernel's x, its residual and the rest, if the input is an add that it can absorb.

        With `may_narrow`, the result may have x's dtype though the sum is wider.
        """
        source, module = self.operands
        if type(source) is not Sum:
            return None
        # The sum becomes a result of the norm's node, so its gradient lacks the norm's share.
        reason = "" if source.is_only_for(1, ADDED) else _SHARED
        if not reason:
            # They are kept, since an alias from a norm's node is given only once.
            residual, x = source.operands = source.terms()
            if x.dtype is torch.float32:
                x, residual = residual, x
            is_mixed = x.dtype in DTYPES and residual.dtype is torch.float32
            found = norms.operands(module, residual, residual.dtype)
            if isinstance(found, str):
                reason = found
            elif x.shape != residual.shape or not (x.dtype is residual.dtype or is_mixed):
                reason = "the terms of its sum differ in shape or dtype"
            elif found.plan not in ("single", "llama") or not _takes(found, x, residual):
                reason = NO_KERNELS
            else:
                return x if may_narrow else x.to(residual.dtype), residual, found
        source.scope.site.note("residual", reason)
        return None

    def alone(self) -> tuple[Tensor, Operands] | None:
        """The input and the rest, if the kernel takes them."""
        source, module = self.operands
        x = force(source)
        found = norms.operands(module, x, x.dtype)
        if isinstance(found, str) or not _takes(found, x):
            return None
        return x, found._replace(copies_input=False) if self.owns_input else found

    def ran(self, total: Tensor | None = None) -> None:
        source, module = self.operands
        self.is_absorbed = True
        norms.note(module)
        if total is not None:
            source.value, source.operands = total, ()
            source.scope.site.note("residual")


def _takes(found: Operands, *rows: Tensor) -> bool:
    is_laid_out = all(map(norms.is_in_rows, rows)) and found.fits(rows[0])
    return is_laid_out and has_kernels(*rows, found.weight, found.bias)


class Scaled(Lazy):
    """A norm's result times a tensor, which a shift would make a modulated norm."""

    def compute(self) -> Any:
        normed, factor = self.operands
        return force(normed) * factor

    def shifted(self, shift: Tensor) -> Any:
        normed, factor = self.operands
        site, found = self.scope.site, normed.alone() if normed.is_only_for(1) else None
        if found is not None and self.is_only_for(1):
            x, operands = found
            if operands.result_dtype(x.dtype) is x.dtype and _is_a_modulation(x, factor, shift):
                x = norms.kept(x, factor, shift) if operands.copies_input else x
                function: Any = norm.layer_norm if operands.settings.centred else norm.rms_norm
                # The model has rounded `1 + scale`, and f32 holds the difference exactly.
                modulation, keywords = (factor.float() - 1, shift), norms.keywords(operands)
                with torch._C._DisableAutocast():
                    y = function(x, x.shape[-1:], modulation=modulation, **keywords)
                normed.ran()
                self.is_absorbed = True
                site.note("modulation")
                return y
        site.note("modulation", "its scale and shift are not a modulation that the kernel takes")
        return self.get() + shift


def _is_a_modulation(x: Tensor, *tensors: Tensor) -> bool:
    def is_shared_by_rows(each: Tensor) -> bool:
        sizes = zip(each.shape[::-1], x.shape[::-1], strict=False)
        broadcasts = each.dim() <= x.dim() and all(ours in (1, theirs) for ours, theirs in sizes)
        return broadcasts and each.shape[-1] == x.shape[-1] and each.numel() < x.numel()

    return is_plain(x) and all(
        is_plain(it) and torch.promote_types(it.dtype, x.dtype) is x.dtype and is_shared_by_rows(it)
        for it in tensors
    )


class Activated(Lazy):
    """Its operands are the input, the kernel's name for the activation, and the model's function."""

    can_outwait_a_linear = True

    def compute(self) -> Any:
        source, _, function = self.operands
        return function(force(source))


class Gated(Lazy):
    """An `Activated` times another tensor."""

    def compute(self) -> Any:
        if found := self.inputs():
            self.ran()
            return glu.apply(*found)
        activated, up = self.operands
        return force(activated) * force(up)

    def inputs(self) -> tuple[GluSettings, Tensor, Tensor | None] | None:
        (activated, up), site = self.operands, self.scope.site
        if not activated.is_only_for(1):
            site.note("mlp", _SHARED)
            return None
        (gate, activation, _), order = activated.operands, ""
        if is_private(gate, Half) and is_private(up, Half):
            halves, index = gate.operands
            if up.operands[0] is halves and halves.value is None:
                both = force(halves.operands[0])
                if type(both) is Tensor and both.dim() and both.size(-1) % 2 == 0:
                    gate, up, order = both, None, "up_first" if index else "gate_first"
        gate, up = force(gate), force(up)
        is_alike = up is None or (up.shape == gate.shape and up.dtype is gate.dtype)
        if not (is_alike and gate.dim() and has_kernels(gate, up) and norms.is_in_rows(gate)):
            site.note("mlp", NO_KERNELS)
            return None
        return GluSettings(activation, 0.0, site.batch_invariant, site.sm_margin, order), gate, up

    def ran(self) -> None:
        self.is_absorbed = self.operands[0].is_absorbed = True
        self.scope.site.note("mlp")


class Linear(Lazy):
    """Its operands are the input, the module, and the module's `Projection`."""

    def compute(self) -> Any:
        source, run = self.operands[0], self.scope.run
        group = [
            each
            for each in run.pending
            if type(each) is Linear and each.value is None and each.operands[0] is source
        ] or [self]
        results = self._as_one_node(source, [each.operands[2] for each in group])
        if results is None:
            x = force(source)
            results = [each.operands[1].forward(x) for each in group]
        for each, result in zip(group, results, strict=False):
            each.value, each.operands = result, ()
        return self.value

    def like(self, with_dtype: bool) -> Any:
        source, _, projection = self.operands
        x = peek(source)
        if with_dtype or not is_plain(x):
            return self.get()
        return x.new_empty(()).expand(*x.shape[:-1], projection.weight.size(0))

    def _as_one_node(self, source: Any, projections: list[linears.Projection]) -> Any:
        """None if the modules should run themselves."""
        run, site = self.scope.run, self.scope.site
        weight = projections[0].weight
        is_autocast = _is_any_autocast_enabled() and torch.is_autocast_enabled(weight.device.type)
        dtype = torch.get_autocast_dtype(weight.device.type) if is_autocast else weight.dtype
        for each in projections:
            if not _is_usual(each, dtype, is_autocast):
                return None

        def takes(x: Tensor, width: int) -> bool:
            is_beside = x.device == weight.device and not x.is_inference()
            return is_beside and width == weight.shape[1] and (x.dtype is dtype or is_autocast)

        is_absorbable = type(source) in LAZY and source.is_only_for(len(projections))
        if is_absorbable and type(source) is Normed:
            found = source.with_sum(may_narrow=is_autocast)
            if found is None and (lone := source.alone()):
                found = lone[0], None, lone[1]
            if found and found[2].plan != "apart" and found[0].dtype in (dtype, torch.float32):
                if takes(found[0], found[0].size(-1)):
                    if results := source.lead(projections, dtype, *found):
                        site.note("linears")
                        return results
        elif is_absorbable and type(source) is Gated and (gating := source.inputs()):
            settings, gate, up = gating
            width = gate.size(-1) // (2 if settings.order else 1)
            is_usual = gate.dtype is dtype and is_plain(gate) and (up is None or is_plain(up))
            if is_usual and takes(gate, width):
                source.ran()
                site.note("linears")
                inputs = gate, up, None, None
                return linears.project(settings, inputs, projections, dtype, run.is_checkpointed)

        x = force(source)
        is_worth_a_node = projections[1:] or projections[0].adapters or weight.dtype is not dtype
        if not is_worth_a_node or not is_plain(x) or not takes(x, x.size(-1)):
            return None
        site.note("linears")
        inputs = x if x.dtype is dtype else x.to(dtype), None, None, None
        return linears.project(None, inputs, projections, dtype, run.is_checkpointed)


def _is_usual(projection: linears.Projection, dtype: torch.dtype, is_autocast: bool) -> bool:
    weight, bias, adapters = projection
    for each in (weight,) if bias is None else (weight, bias):
        is_cast = is_autocast and each.dtype in DTYPES
        if type(each) not in _PLAIN or not (each.dtype is dtype or is_cast):
            return False
    # PEFT takes an adapter's products in f32, whose range f16 lacks.
    if adapters and dtype is torch.float16 and not is_autocast:
        return False
    for a, b, *_ in adapters:
        if type(a) not in _PLAIN or type(b) not in _PLAIN or a.dtype is torch.float64:
            return False
    return weight.layout is torch.strided and weight.ndim == 2 and 0 not in weight.shape
