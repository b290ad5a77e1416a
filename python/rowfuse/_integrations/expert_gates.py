"""Finds which formula a module of Transformers' experts computes, by running its code on probes."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn

from .._core.observing import (
    MISSING,
    Global,
    Observation,
    comparable,
    conditions_hold,
    globals_hold,
    globals_of,
    in_fresh_thread,
    is_constant,
    is_number,
    observe,
)
from .._core.sites import Unproven
from .._ops.glu import GluSettings

_SMOOTH: Final = "silu", "gelu", "tanh", "erf", "sigmoid"
_CLAMPS: Final = "clamp", "clamp_min", "clamp_max", "clip"
_OF_A_GATE: Final = *_SMOOTH, *_CLAMPS, "chunk", "getitem", "neg"
_OF_A_LOOP: Final = (
    *_OF_A_GATE,
    *("zeros_like", "device", "set_grad_enabled", "one_hot", "permute", "greater", "nonzero"),
    *("unbind", "eq", "bool", "where", "linear", "matmul", "index_add"),
)
_FORMULAS: Final[dict[str, Any]] = {
    "silu": torch._C._nn.silu,
    "gelu": torch._C._nn.gelu,
    "gelu_tanh": partial(torch._C._nn.gelu, approximate="tanh"),
}
# What Transformers' decorator says of a class.
_FLAGS: Final = "has_gate", "has_bias", "is_transposed", "has_post_expert_norm"
PARAMETERS: Final = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
_MOST_VERDICTS: Final = 16

Conditions = tuple[tuple[str, object], ...]


class Verdict(NamedTuple):
    gate: GluSettings | str  # A string is why the kernels do not compute it.
    # It holds for these attributes, for those of `act_fn` if that is a module, and for the globals.
    conditions: Conditions
    of_activation: Conditions
    globals: list[Global]

    def holds(self, module: Any) -> bool:
        if not conditions_hold(module, self.conditions) or not globals_hold(self.globals):
            return False
        if not self.of_activation:
            return True
        activation = module._modules.get("act_fn")
        return activation is not None and conditions_hold(activation, self.of_activation)


def verdict(module: Any, loop: Any, known: list[Verdict], may_probe: bool = True) -> Verdict | None:
    """Of its gate, and of `loop` if that is the forward which would run. It adds to `known`."""
    for each in known:
        if each.holds(module):
            return each
    if not may_probe:
        return None
    found: Verdict = in_fresh_thread(_probe, module, loop)
    known[:] = [found, *known[: _MOST_VERDICTS - 1]]
    return found


def _probe(module: Any, loop: Any) -> Verdict:
    try:
        return _Probe(module).run(loop)
    except Unproven as reason:
        activation = module._modules.get("act_fn")
        own = _settings(module, "_apply_gate", *["act_fn"] * (activation is None))
        return Verdict(str(reason), own, _settings(activation, "forward") if activation else (), [])


def _settings(module: nn.Module, *others: str) -> Conditions:
    """All that a refusal is likely to rest on."""
    names = *(name for name, each in vars(module).items() if is_constant(each)), *others
    return tuple((name, comparable(getattr(module, name, MISSING))) for name in names)


class _Probe:
    def __init__(self, module: Any) -> None:
        self.module, self.globals = module, list[Global]()
        self.reads = {
            name: comparable(getattr(module, name, MISSING)) for name in (*_FLAGS, "_apply_gate")
        }
        self.replaced: dict[str, object] = {}
        self.of_activation: dict[str, object] = {}

    def run(self, loop: Any) -> Verdict:
        if self.reads["has_gate"] is not True:
            raise Unproven("its experts have no gate")
        if self.reads["has_post_expert_norm"] not in (False, MISSING):
            raise Unproven("a norm follows each expert")
        if id(getattr(self.module._apply_gate, "__self__", None)) != id(self.module):
            raise Unproven("its gate was replaced on the instance")
        if (activation := self.module._modules.get("act_fn")) is not None:
            self._replace(activation)
        gate, bounds = self._gate()
        if loop is not None:
            self._check_loop(loop, gate, bounds)
        return Verdict(gate, (*self.reads.items(),), (*self.of_activation.items(),), self.globals)

    def _replace(self, activation: nn.Module) -> None:
        """The other probes get its formula in its place."""
        x, forward = _values(()).requires_grad_(), type(activation).forward
        refusal = Unproven("its activation is neither SiLU nor GELU")
        try:
            seen = observe(activation, x, {}, also=_SMOOTH)
        except Unproven:
            raise refusal from None
        matches = [each for each in _FORMULAS.values() if _agree(seen.result, each(x), 1.0)]
        if seen.asks or not matches:
            raise refusal
        self.replaced["act_fn"] = matches[0]
        self.of_activation = {**seen.reads, "forward": forward}
        self.globals += globals_of(forward, type(activation))

    def _observe(
        self, function: Any, what: str, replaced: Mapping[str, object], *tensors: Tensor
    ) -> Observation:
        # This shares the module's attributes, and has `function` for its forward.
        kind = type("Probed", (type(self.module),), {"forward": function})
        probed: Any = object.__new__(kind)
        vars(probed).update(vars(self.module))
        also, replaced = _OF_A_GATE if what == "gate" else _OF_A_LOOP, {**self.replaced, **replaced}
        try:
            seen = observe(probed, tensors[0].requires_grad_(), replaced, *tensors[1:], also=also)
        except Unproven as reason:
            raise Unproven(str(reason).replace("its forward", f"its {what}")) from None
        self.reads |= {name: each for name, each in seen.reads.items() if name not in replaced}
        self.globals += globals_of(function, kind)
        return seen

    def _gate(self) -> tuple[GluSettings, set[float]]:
        """Also gives the bounds of its clamps, beyond each of which the probe has values."""
        function = self.reads["_apply_gate"]
        if not inspect.isfunction(function):
            raise Unproven("its gate is no function of Python's")
        first = self._observe(function, "gate", {}, torch.ones(3, 16, dtype=torch.float64))
        values = _values(bounds := _bounds(first))
        gates, ups = torch.meshgrid(values, values, indexing="xy")
        packed = {
            "gate_first": torch.cat([gates, ups], 1),
            "alternate": torch.stack([gates, ups], 2).flatten(1),
        }
        for order, gate_up in packed.items():
            seen = self._observe(function, "gate", {}, gate_up)
            if seen.asks - {"dtype"}:
                raise Unproven("its gate depends on the shape of its input")
            for gate in (
                *(GluSettings(name, order=order) for name in _FORMULAS),
                *(GluSettings("clamped", each, order=order) for each in bounds),
            ):
                if _agree(seen.result, _gated(gate, gate_up), 1 + ups.abs()):
                    return gate, bounds
        raise Unproven("its gate is none of `glu`'s")

    def _check_loop(self, loop: Any, gate: GluSettings, bounds: set[float]) -> None:
        """Transformers' other implementations are the formula. A class's own code may not be."""
        random = torch.Generator().manual_seed(0)
        normal = partial(torch.randn, generator=random, dtype=torch.float64)
        x = normal(24, 8) * torch.logspace(-2, 2, 24, dtype=torch.float64)[:, None]
        indices, weights = normal(24, 3).argsort(1)[:, :2], normal(24, 2)
        gate_up, down = normal(3, 12, 8), normal(3, 8, 6)
        biases = [normal(3, size) * bool(self.module.has_bias) for size in (12, 8)]
        laid = [each.mT if self.module.is_transposed else each for each in (gate_up, down)]
        names = PARAMETERS if self.module.has_bias else PARAMETERS[:2]
        replaced = {**dict(zip(names, (*laid, *biases), strict=False)), "num_experts": 3}
        seen = self._observe(loop, "eager forward", replaced, x, indices, weights)
        gated = _gated(gate, (gate_up[indices] @ x[:, None, :, None])[..., 0] + biases[0][indices])
        rows = (down[indices] @ gated[..., None])[..., 0] + biases[1][indices]
        expected = (rows * weights[..., None]).sum(1)
        scale = expected.abs().amax(1, keepdim=True)
        if seen.asks_sizes() or _bounds(seen) != bounds or not _agree(seen.result, expected, scale):
            raise Unproven("its eager forward is not the formula of `experts`")


def _bounds(seen: Observation) -> set[float]:
    given = (each for name, arguments in seen.steps if name in _CLAMPS for each in arguments)
    return {abs(float(each)) for each in given if is_number(each) and 0 < abs(each) < 1e30}


def _values(bounds: Any) -> Tensor:
    around = [each * factor for each in bounds for factor in (0.9, 1.1, 8)]
    sizes = torch.cat([torch.logspace(-3, 4, 50), torch.tensor(around)]).double()
    return torch.cat([sizes, -sizes])


def _gated(settings: GluSettings, gate_up: Tensor) -> Tensor:
    is_halved, limit = settings.order == "gate_first", settings.limit
    gate, up = gate_up.chunk(2, -1) if is_halved else (gate_up[..., ::2], gate_up[..., 1::2])
    if settings.activation != "clamped":
        return torch.mul(_FORMULAS[settings.activation](gate), up)
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * (1.702 * gate).sigmoid()


def _agree(found: Tensor, expected: Tensor, scale: Tensor | float) -> bool:
    """It allows for code that works in f32."""
    return found.shape == expected.shape and torch.allclose(
        found / scale, expected / scale, rtol=1e-5, atol=1e-6
    )
