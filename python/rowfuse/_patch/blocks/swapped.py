"""The class of a swapped block: a subclass of its own, that passes for it."""

from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import isfunction
from typing import Any, Final, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import classes
from ..compiling import TRACES_OPERATORS
from ..part import Options, Outcome, Part, Unproven
from ..plain import is_plain
from .leading_norm import Normed
from .plans import Plans
from .tracing import Trace, pattern_of, usual_pattern

# On each such class: the class that it stands for, and the name of its form.
_RECIPE: Final = "_rowfuse_block"
_FORMS: Final[dict[str, "Form"]] = {}

# The norm that made a block's input, and whether the layer ends by adding its sum to the result.
Offer = tuple[Normed, bool]
# The block's result, and that sum unless it is added already.
Joined = tuple[Any, Tensor | None]


class Form(NamedTuple):
    """One shape of block, which many classes share."""

    name: str
    # Spares most modules the probe.
    may_fit: Callable[[nn.Module], bool]
    # Decides only whether the user is told that it was left alone.
    is_evident: Callable[[nn.Module], bool]
    # The plan that a trace shows. It raises `Unproven`, as does `describe`.
    find: Callable[[Trace], Any]
    describe: Callable[[Any, Any], str]
    # Takes the module, the plan and the arguments. It may give `NotImplemented` before any effect.
    run: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
    # As `run`, with a norm in the block's first autograd node. It may give None before any effect.
    join: Callable[[Any, Any, tuple[Any, ...], dict[str, Any], Offer], Joined | None] | None = None
    # Further members of the class, for the forward that it had.
    members: Callable[[Any], dict[str, object]] = lambda forward: {}


def part_for(form: Form) -> Part:
    _FORMS[form.name] = form
    return Part(partial(_swap, form), partial(_restore, form))


def _swap(form: Form, module: nn.Module, options: Options) -> Outcome | None:
    kind: Any = type(module)
    if hasattr(kind, _RECIPE):
        if getattr(kind, _RECIPE)[1] == form.name:
            vars(module).update(options)
        return None
    # Scripted modules have no such forward, and traced ones are pickled in a way of their own.
    is_ordinary = (
        isfunction(getattr(kind, "forward", None)) and kind.__reduce__ is object.__reduce__
    )
    if not is_ordinary or not module._modules or not form.may_fit(module):
        return None
    try:
        classes.check_forward_is_the_classes(module)
        plan = _plans(form.name, kind.forward).get(module, usual_pattern(kind.forward))
        if isinstance(plan, str):
            raise Unproven(plan)
        detail = form.describe(module, plan)
    except Unproven as reason:
        return Outcome(kind.__name__, str(reason), True) if form.is_evident(module) else None
    classes.set_class(module, _class_for(form.name, kind, kind.forward))
    vars(module).update(options)
    return Outcome(kind.__name__, detail)


def _restore(form: Form, module: nn.Module) -> Outcome | None:
    recipe: Any = getattr(type(module), _RECIPE, (None, ""))
    original, name = recipe
    if name != form.name:
        return None
    classes.restore(module, _RECIPE)
    return Outcome(original.__name__)


def join(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], offer: Offer) -> Joined | None:
    """Does what a call of `module` would, if it is a block that can take the norm."""
    own = vars(type(module)).get("_rowfuse_join")
    if own is None or not is_plain(module) or module._compiled_call_impl is not None:
        return None
    joined: Joined | None = own(module, args, kwargs, offer)
    return joined


@cache
def _plans(name: str, forward: Callable[..., Any]) -> Plans[Any]:
    return Plans(forward, _FORMS[name].find)


@cache
def _class_for(name: str, original: Any, proven: Callable[..., Any]) -> type[nn.Module]:
    plans, run, take_norm = _plans(name, proven), _FORMS[name].run, _FORMS[name].join

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (TRACES_OPERATORS[name] or not is_compiling()) and original.forward is proven:
            plan = plans.get(self, pattern_of(args, kwargs))
            if not isinstance(plan, str):
                result = run(self, plan, args, kwargs)
                if result is not NotImplemented:
                    return result
        return original.forward(self, *args, **kwargs)

    def join(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any], offer: Offer) -> Any:
        if not take_norm or type(self).forward is not forward or original.forward is not proven:
            return None
        plan = plans.get(self, pattern_of(args, kwargs))
        return None if isinstance(plan, str) else take_norm(self, plan, args, kwargs, offer)

    # `torch.compile` keeps, and limits, its graphs for each code object.
    forward.__code__ = forward.__code__.replace(co_name=f"{original.__name__}_forward")
    members = {
        "forward": wraps(proven)(forward),
        "_rowfuse_join": join,
        **classes.LAUNCH_OPTIONS,
        **_FORMS[name].members(proven),
    }
    return classes.look_alike(original, members, _RECIPE, (original, name), _new_instance)


def _new_instance(original: Any, name: str) -> nn.Module:
    return object.__new__(_class_for(name, original, original.forward))
