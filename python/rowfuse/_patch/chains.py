"""The lazy values of a layer, and the kernels in which each absorbs the ones before it.

    add, norm              the add runs in the norm
    norm, mul, add         a modulated norm
    activation, mul        `glu`
    norm or glu, linears   one autograd node, which makes their input again in the backward
    glu, linear, add       the add runs in the product's epilogue

Each value can also compute itself as the model's code would have, and does when it must.
"""

from functools import partial
from typing import Any, Final

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from .._core.cards import is_in_packets
from .._core.interception import NO_KERNELS
from .._core.sharding import has_kernels
from .._core.tensors import is_in_rows
from .._ops import glu, linears, norm
from .._ops.glu import GluSettings
from .._ops.linear import LinearSettings
from .lazy import ADDED, LAZY, Halves, Lazy, View, force, peek
from .norms import forward as norms
from .norms.forward import Operands

_SHARED: Final = "something else reads a value on the way"


class Sum(Lazy):
    is_a_sum = True

    def compute(self) -> Any:
        # A backward hook of the old kind is given the gradients of a module's last node.
        for place, term in enumerate(() if self.scope.module._backward_hooks else self.operands):
            is_a_branch = type(term) is Linear and term.is_only_for(1)
            if is_a_branch and type(term.operands[0]) is Gated:
                total = term.compute(partial(self._term, 1 - place))
                if term.is_absorbed:
                    self.scope.site.note("residual")
                    return total
        left, right = self.terms()
        return left + right

    def terms(self) -> tuple[Any, Any]:
        # The branch comes first, since it may absorb the residual's own add.
        if type(self.operands[0]) is Sum:
            force(self.operands[1])
        self.operands = (*map(force, self.operands),)
        return self._term(0), self._term(1)

    def _term(self, place: int) -> Any:
        """With a node's alias of x as its term, the add leaves the sum of x's gradients to that."""
        term, run = force(self.operands[place]), self.scope.run
        if run.passed[0] is term:
            (_, version, alias), run.passed = run.passed, (None,)
            if term._version == version and term.requires_grad and term.is_set_to(alias):
                self.scope.site.note("residual")
                self.operands = (self.operands[0], alias) if place else (alias, self.operands[1])
                return alias
        return term

    def like(self, with_dtype: bool) -> Any:
        left, right = (peek(each, True) for each in self.operands)
        return left if (left.shape, left.dtype) == (right.shape, right.dtype) else self.get()


class Normed(Lazy):
    """Its operands are the input and the norm."""

    can_outwait_a_linear = True

    def compute(self) -> Any:
        source, module = self.operands
        if found := self.inputs():
            x, residual, operands = found
            # A later add of x may leave its gradient to a node that passes x on.
            is_passed = residual is None and x.requires_grad and not self.owns_input
            is_passed = is_passed and "residual" in self.scope.parts
            if is_passed and operands.is_one_call() and (results := self.lead([], x.dtype, *found)):
                return results[0]
            if residual is not None or self.owns_input or not operands.copies_input:
                y, total = norms.follow(operands, x, residual)
                self.ran(total)
                return y
        return module.forward(force(source))

    def like(self, with_dtype: bool) -> Any:
        x = peek(self.operands[0], with_dtype)
        found = norms.operands(self.operands[1], x, x.dtype) if with_dtype else None
        if isinstance(found, str) or (found and found.result_dtype(x.dtype) is not x.dtype):
            return self.get()
        return x

    def inputs(self, read_as: Any = None, adds: bool = True) -> tuple[Any, Any, Any] | None:
        """The kernel's x, a residual if it absorbs an add, and its other operands.

        `read_as` is the dtype to which autocast would round the result for all its readers.
        """
        source, module = self.operands
        if adds and type(source) is Sum:
            # The sum becomes a result of the norm's node, so its gradient lacks the norm's share.
            reason = _SHARED
            if source.is_only_for(1, ADDED):
                residual, x = source.terms()
                if x.dtype is torch.float32:
                    x, residual = residual, x
                found: Any = norms.operands(module, residual, residual.dtype)
                is_alike = x.dtype is residual.dtype or residual.dtype is torch.float32
                reason = "the terms of its sum differ in shape or dtype"
                if is_alike and not x.is_nested and x.shape == residual.shape:
                    takes = type(found) is Operands and found.is_one_call(read_as is x.dtype)
                    if takes and found.fits(x, residual):
                        is_ready = x.dtype in (read_as, residual.dtype)
                        return x if is_ready else x.to(residual.dtype), residual, found
                    reason = NO_KERNELS
            source.scope.site.note("residual", reason)
        x = force(source)
        found = norms.operands(module, x, x.dtype)
        return (x, None, found) if not isinstance(found, str) and found.fits(x) else None

    def lead(self, projections: Any, dtype: Any, x: Tensor, residual: Any, found: Any) -> Any:
        """The results of one node for it and those linears, or None."""
        run, inputs = self.scope.run, (x, residual, found.weight, found.bias)
        copies = found.copies_input and not self.owns_input
        results = linears.project(found.settings, inputs, projections, dtype, run, copies)
        if results:
            passed = results[len(projections) or 1]
            self.ran(None if residual is None else passed)
            if residual is None and passed.requires_grad:
                run.passed = x, x._version, passed
        return results

    def ran(self, total: Tensor | None = None) -> None:
        (source, module), self.is_absorbed = self.operands, True
        norms.note(module)
        if total is not None:
            source.value, source.operands = total, ()
            source.scope.site.note("residual")


class Product(Lazy):
    """Its operands are two factors, and whether the first is the left: a product lies as that."""

    def compute(self) -> Any:
        first, second, is_left = map(force, self.operands)
        return first * second if is_left else second * first


class Scaled(Product):
    """A norm's result times a tensor, which a shift would make a modulated norm."""

    def shifted(self, shift: Tensor) -> Any:
        (normed, factor, _), site = self.operands, self.scope.site
        found = self.is_only_for(1) and normed.is_only_for(1) and normed.inputs(adds=False)
        if not found or found[2].result_dtype(found[0].dtype) is not found[0].dtype:
            site.note("modulation", _SHARED)
        elif not all(norm.is_a_modulation(each, found[0]) for each in (factor, shift)):
            site.note("modulation", "its scale and shift are not one row for each sample")
        else:
            x, _, (weight, bias, settings, _, copies_input) = found
            x = norms.kept(x, factor, shift, weight) if copies_input else x
            # The model has rounded `1 + scale`, and f32 holds the difference exactly.
            modulation, self.is_absorbed = (factor.float() - 1, shift), True
            normed.ran()
            site.note("modulation")
            return norm.modulated_norm(settings, x, modulation, weight, bias, x.dtype)
        return self.get() + shift


class Activated(Lazy):
    """Its operands are the input, the kernel's name for the activation, and the model's own."""

    can_outwait_a_linear = True

    def compute(self) -> Any:
        return self.operands[2](force(self.operands[0]))


class Gated(Product):
    """An `Activated` times another tensor."""

    def compute(self) -> Any:
        if found := self.inputs():
            self.ran()
            return glu.apply(*found)
        return super().compute()

    def inputs(self, request: Any = None) -> tuple[GluSettings, Tensor, Tensor | None] | None:
        """`request` is a `Gate`, for the linears that make the two if they have not run yet."""
        (activated, up, is_left), site = self.operands, self.scope.site
        if not activated.is_only_for(1):
            site.note("mlp", _SHARED)
            return None
        gate, activation, _ = activated.operands
        settings = GluSettings(activation, 0.0, site.batch_invariant, site.sm_margin)
        if type(gate) is type(up) is View and gate.is_only_for(1) and up.is_only_for(1):
            halves, _, (*index,) = gate.operands
            if type(halves) is Halves and halves is up.operands[0] and halves.value is None:
                packed = settings._replace(order="up_first" if index[0] else "gate_first")
                both = force(_gating(halves.operands[0], None, packed, request))
                if type(both) is Tensor and both.ndim and both.size(-1) % 2 == 0:
                    halves.is_absorbed = gate.is_absorbed = up.is_absorbed = True
                    gate, up, settings = both, None, packed
        gate, up = force(_gating(gate, up, settings, request)), force(up)
        is_taken = has_kernels(gate, up) and gate.ndim and is_in_rows(gate)
        is_alike = is_taken and (up is None or (up.shape == gate.shape and up.dtype is gate.dtype))
        if not is_alike or not (is_left or up is None or is_in_rows(up)):
            site.note("mlp", NO_KERNELS)
            return None
        return settings, gate, up

    def ran(self) -> None:
        self.is_absorbed = self.operands[0].is_absorbed = True
        self.scope.site.note("mlp")


def _gating(gate: Any, up: Any, settings: GluSettings, request: Any) -> Any:
    """Hands the request to `gate`, if that and `up` are all the linears of a group."""
    if request and type(gate) is Linear and gate.value is None:
        members = [gate] if up is None else [gate, up]
        is_alike = up is None or (type(up) is Linear and up is not gate and up.group is gate.group)
        if is_alike and [it.operands[2][0].shape for it in gate.group] == [
            gate.operands[2][0].shape
        ] * len(members):
            request.settings, (*others, projection) = settings, gate.operands
            request.is_only_reader = all(it.is_only_for(1) for it in members)
            for each in members:
                each.request = request
            gate.operands = *others, projection._replace(gate=request)
    return gate


class Linear(Lazy):
    """Its operands are the input, the module, and the module's `Projection`."""

    group: list["Linear"]
    # That of the gate that reads it.
    request: Any = None

    def __init__(self, scope: Any, source: Any, module: Any, projection: Any) -> None:
        # Those of one input that come in a row are computed together.
        last = (run := scope.run).last_linears
        is_next = last and last[0].value is None and last[0].operands[0] is source
        if not is_next or (last[0].operands[2].fp8 is None) != (projection.fp8 is None):
            last = run.last_linears = []
        if projection[2] and any(each.dropout for each in projection[2]):
            # Dropout draws its numbers in the model's order. A gate's linears come first anyway.
            up = source.operands[1] if type(source) is Gated and source.operands else None
            is_fed = type(up) is Linear and up.group is run.last_adapted
            if run.last_adapted and run.last_adapted is not last and not is_fed:
                run.last_adapted[0].get()
            run.last_adapted = last
        self.group = last
        last.append(self)
        Lazy.__init__(self, scope, source, module, projection)

    def compute(self, addend: Any = None) -> Any:
        """`addend` gives the other term of a sum that alone reads this, and may absorb it."""
        source, group = self.operands[0], self.group[:] or [self]
        self.group.clear()
        if results := self._as_one_node(source, [each.operands[2] for each in group], addend):
            self.scope.site.note("linears")
        else:
            results = [each.operands[1].forward(force(source)) for each in group]
        if addend and self.is_absorbed:
            return results[0]
        for each, result in zip(group, results, strict=False):
            each.value, each.operands = result, ()
        return self.value

    def given(self) -> Any:
        value = self.get()
        if self.request:
            self.request.is_only_reader = False
        return value

    def like(self, with_dtype: bool) -> Any:
        x, (weight, *_) = peek(self.operands[0]), self.operands[2]
        if with_dtype or type(x) is not Tensor:
            return self.get()
        return x.new_empty(()).expand(*x.shape[:-1], len(weight))

    def _as_one_node(self, source: Any, projections: list[Any], addend: Any) -> Any:
        run, site, (weight, _, adapters, *_) = self.scope.run, self.scope.site, projections[0]
        if site.batch_invariant or site.sm_margin:
            options = LinearSettings(site.batch_invariant, site.sm_margin)
            projections = [each._replace(options=options) for each in projections]
        dtype = linears.product_dtype(weight)
        is_cast, read_as = dtype is not weight.dtype, _is_any_autocast_enabled() and dtype
        if type(source) in LAZY and source.is_only_for(len(projections)):
            if type(source) is Normed and (found := source.inputs(read_as)):
                is_taken = found[0].dtype in (dtype, torch.float32) and found[2].plan != "apart"
                if is_taken and (results := source.lead(projections, dtype, *found)):
                    return results
            elif type(source) is Gated:
                # A checkpoint's second forward may never read the product.
                request = linears.Gate() if adapters or not run.is_second else None
                if gating := source.inputs(request):
                    addend = addend and not projections[1:] and addend()
                    addend = addend if _is_like_a_result(addend, gating[1], weight) else None
                    inputs = *gating[1:], request and vars(request).pop("product", None), addend
                    if results := linears.project(gating[0], inputs, projections, dtype, run):
                        source.ran()
                        self.is_absorbed = addend is not None
                        return results
        # Attention saves its result anyway, so a copy in FP8 would only take more memory.
        is_saved = projections[0].fp8 and linears.is_attentions(force(source))
        if is_cast or adapters or projections[1:] or is_saved:
            return linears.project(None, (force(source), None, None, None), projections, dtype, run)


def _is_like_a_result(it: Any, x: Tensor, weight: Tensor) -> bool:
    if type(it) is not Tensor or it.dtype is not x.dtype or it.device != x.device:
        return False
    is_dense = has_kernels(it) and it.is_contiguous() and is_in_packets(it)
    return is_dense and it.shape == (*x.shape[:-1], weight.size(0))


# Those whose value is never a tensor that something else has.
NEW_TENSORS: Final = {Sum, Normed, Gated, Linear}
