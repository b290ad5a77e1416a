"""Transformers' experts on our kernels, through its registry of their implementations.

A module finds its implementation by the name in its `config`. A swapped one has a view of it, with
our name. So the model's own config, which is saved and may be shared, never changes, and still
names what runs the calls that the kernels cannot take. The module's forward stays as it is, since
expert parallelism holds on to it.
"""

import inspect
import sys
from functools import cache
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._core import sites
from .._core.cards import HALVES, has_products
from .._core.interception import NO_KERNELS, REPLACED, Obstacles, is_pytorch_intact
from .._core.routing import DTYPES, route
from .._core.sites import SITE, Site, Unproven, own_class, site_of
from .._ops import scaled
from .._ops.experts import EXPERTS, ExpertSettings
from .._ops.glu import GluSettings
from .._ops.head.call import product_dtype
from . import transformers
from .expert_gates import PARAMETERS, Verdict, verdict

_HOME: Final = "transformers.integrations.moe"
_NAME: Final = "rowfuse"
# These compute the formula from the module's parameters and its gate.
_STANDARD: Final = "grouped_mm", "batched_mm", "auto"
_ARGUMENTS: Final = "hidden_states", "top_k_index", "top_k_weights"


class _Class(NamedTuple):
    registry: Any
    loop: Any  # its own forward, which is the implementation "eager"
    standard: tuple[Any, ...]
    # What probes have found of its modules: of their gates alone, and of those with the loop.
    of_gates: list[Verdict]
    of_loops: list[Verdict]


def find(module: Any, swaps: bool) -> str | None:
    """What it becomes, or None if it is no layer of experts."""
    kind: Any = own_class(module)
    if not hasattr(kind, "_apply_gate") or _HOME not in sys.modules:
        has_stacks = any(each.dim() == 3 for each in module.parameters(recurse=False))
        if has_stacks and hasattr(module, "num_experts"):
            raise Unproven("it does not use Transformers' registry of experts")
        return None
    if _read(kind).loop is not (known := _class(kind)).loop:
        raise Unproven("its forward was replaced")
    if site_of(module) or "config" not in vars(module):
        raise Unproven("its forward does more than call its experts")
    if isinstance(gate := _gate(module, known, _own(module, known)), str):
        raise Unproven(gate)
    detail = f'experts, activation="{gate.activation}"' + f", limit={gate.limit}" * bool(gate.limit)
    if swaps:
        sites.swap(module, members).parts["experts"] = detail
        module.config = _Config(module.config)
    return detail


def _read(kind: Any) -> _Class:
    home, forward = sys.modules[_HOME], kind.forward
    forwards = (vars(each).get("forward") for each in kind.__mro__)
    found = [inspect.getclosurevars(each).nonlocals for each in forwards if _dispatches(each)]
    calls_its_base = "super" in getattr(getattr(forward, "__code__", None), "co_names", ())
    if len(found) != 1 or not (_dispatches(forward) or calls_its_base):
        raise Unproven("its forward is not that of Transformers' registry of experts")
    if (registry := found[0].get("experts_interface")) is not home.ALL_EXPERTS_FUNCTIONS:
        raise Unproven("it has a registry of its own, as quantised experts do")
    functions = (getattr(home, f"{name}_experts_forward", None) for name in _STANDARD)
    standard = tuple(each for each in functions if _is_from_home(each))
    return _Class(registry, found[0]["original_forward"], standard, [], [])


# It outlasts a later wrapper around the forward, so a patched module can still be copied.
_class: Final = cache(_read)


def _is_from_home(function: Any) -> bool:
    return inspect.isfunction(function) and function.__globals__.get("__name__") == _HOME


def _dispatches(function: Any) -> bool:
    return _is_from_home(function) and "original_forward" in function.__code__.co_freevars


class _Config:
    """A config, but for the name of the implementation."""

    _experts_implementation = _NAME

    def __init__(self, own: Any) -> None:
        object.__setattr__(self, "_own", own)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._own, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._own, name, value)

    def __reduce__(self) -> Any:
        return _Config, (self._own,)


def _own_config(module: Any) -> Any:
    return config._own if type(config := module.config) is _Config else config


def restore(module: Any) -> None:
    module.config = _own_config(module)


def members(original: Any) -> dict[str, object]:
    """Of the class of a swapped module."""
    known = _class(original)
    known.registry.register(_NAME, _forward)

    def load(module: Any, state: Any) -> None:
        original.__setstate__(module, state)
        # Compiled code cannot probe, and may be the first to call it in this process.
        name = getattr(_own_config(module), "_experts_implementation", "")
        if name in (None, "eager", *_STANDARD):
            _gate(module, known, _own(module, known))

    return {"__setstate__": load, "_rowfuse_class": known}


def _own(module: Any, known: _Class) -> Any:
    """The implementation that would run without us."""
    name = _own_config(module)._experts_implementation
    if name is None or name == "eager":
        return known.loop
    return known.registry.get_interface(_STANDARD[0] if name == _NAME else name, known.loop)


def _gate(module: Any, known: _Class, own: Any) -> GluSettings | str:
    """A string is why the kernels cannot stand for `own`."""
    if own is known.loop:
        found = verdict(module, own, known.of_loops, not is_dynamo_compiling())
    elif own in known.standard:
        found = verdict(module, None, known.of_gates, not is_dynamo_compiling())
    else:
        return "the model has chosen another library's implementation"
    return "its gate has changed" if found is None else found.gate


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (site := module.__dict__.get(SITE)) is None:
        raise ValueError(f'Call `rowfuse.patch(model)`, rather than choose the experts "{_NAME}"')
    known = type(module)._rowfuse_class
    own, given = _own(module, known), args
    if kwargs:
        given = (*args, *[kwargs.get(name) for name in _ARGUMENTS[len(args) :]])
    if len(args) + len(kwargs) != 3 or not all(isinstance(each, Tensor) for each in given):
        result: Tensor | str = "it has other arguments than states, indices and weights"
    elif isinstance(gate := _gate(module, known, own), str):
        result = gate
    else:
        result = _fused(module, site, gate, *given)
    if not is_dynamo_compiling():
        site.tally["experts", result if isinstance(result, str) else ""] += 1
    return own(module, *args, **kwargs) if isinstance(result, str) else result


def _fused(
    module: Any, site: Site, gate: GluSettings, x: Tensor, indices: Tensor, weights: Tensor
) -> Tensor | str:
    if not has_products(x):
        return "the kernels need a Hopper GPU"
    if not is_pytorch_intact():
        return REPLACED
    if (activation := module._modules.get("act_fn")) is not None and (
        reason := Obstacles(site, transformers.is_idle_hook).obstacle(activation)
    ):
        return reason
    # Each is read once, since a parametrisation, such as an adapter's, computes it.
    gate_up, down = module.gate_up_proj, module.down_proj
    biases = [getattr(module, name) if module.has_bias else None for name in PARAMETERS[2:]]
    inputs: Any = x, indices, weights, gate_up, down, *biases
    if not isinstance(gate_up, Tensor) or not isinstance(down, Tensor) or route(*inputs) == "torch":
        return NO_KERNELS
    # As in Transformers, the states are rounded to the weights' dtype.
    dtype = gate_up.dtype if gate_up.dtype in HALVES else product_dtype(gate_up)
    if dtype not in HALVES or down.dtype is not gate_up.dtype or weights.dtype not in DTYPES:
        return "the kernels need weights in bf16 or f16, or autocast"
    if site.sm_margin:
        gate = GluSettings(gate.activation, gate.limit, False, site.sm_margin, gate.order)
    settings = ExpertSettings(gate, bool(module.is_transposed), dtype)
    if not _are_as_usual(module, x, indices, weights, down):
        return "its tensors have other shapes than those of `experts`"
    if not EXPERTS.takes(settings, *inputs):
        return "the kernels need sizes that are multiples of 8, and at most 8192 experts"
    if "fp8" in site.parts:
        count, width = down.size(0), x.size(1)
        tokens = scaled.USUAL_TOKENS if site.batch_invariant else x.size(0)
        sizes = tokens * indices.size(1) // count, 3 * down.size(1) * down.size(2) // width, width
        site.note("fp8", reason := scaled.obstacle(x, dtype, sizes, count))
        settings = ExpertSettings(*settings[:3], not reason)
    y: Tensor = EXPERTS(settings, *inputs)[0]
    return y if dtype is x.dtype else y.to(x.dtype)


def _are_as_usual(
    module: nn.Module, x: Tensor, indices: Tensor, weights: Tensor, down: Tensor
) -> bool:
    """The launch checks the other sizes."""
    if x.dim() != 2 or indices.dim() != 2 or down.dim() != 3 or weights.shape != indices.shape:
        return False
    # An index of `num_experts` marks an expert that is elsewhere.
    is_counted = getattr(module, "num_experts", None) == down.size(0)
    return is_counted and indices.dtype in (torch.int64, torch.int32)
