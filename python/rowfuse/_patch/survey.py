"""Reads a forward for the places where its lazy values may meet. Nothing of the model's runs.

It decides which modules `patch` swaps, and what the report foretells. A mistake here changes no
result, for each call decides anew what it fuses.
"""

import ast
import inspect
import operator
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any, Final

import torch
from torch import nn

from .._core.observing import MISSING, is_constant
from .._core.sites import Unproven, own_class
from .._integrations import peft, transformers
from .._native import is_our_norm
from . import activations, rotary
from .head import Transform, is_a_factor, step_of_method
from .rewriting import is_super
from .rotary_probe import PAIR, TENSOR, Call, Rotation
from .source import layers_of, tree_of

_PASSING: Final = "view", "reshape", "transpose", "unflatten", "chunk"
_RANKS: Final = (4, 3), (4, 2), (3, 2), (4, 4)
_JOINING: Final = {"normed", "linear's input"}
_GIVEN: Final = object()
_TESTS: Final[dict[type, Any]] = {
    **{ast.Is: operator.is_, ast.IsNot: operator.is_not, ast.Eq: operator.eq},
    **{ast.NotEq: operator.ne, ast.Gt: operator.gt},
}
_tree_of: Final = cache(tree_of)

# What an expression may be: words such as "sum" and "normed", an activation's name, and the
# `Transform` of logits.
Kinds = frozenset[object]
_NOTHING: Final[Kinds] = frozenset()
# The result of an inner forward that has left out its logits, which no reader can get back.
_OUTPUT: Final[Kinds] = frozenset(["spent logits"])


class Survey:
    def __init__(self, module: nn.Module, head: nn.Module | None = None) -> None:
        self.module, self._head = module, head
        # By part: what it would do, or else why it would not.
        self.found: dict[str, str] = {}
        self.refused: dict[str, str] = {}
        self.doubt = "the loss is not taken of the head's logits"
        self.follows: set[str] = set()
        # The modules through which the head is called.
        self.holders: list[nn.Module] = []
        self._has_a_norm = False
        self._open: list[object] = []
        self._kinds: dict[str, Kinds] = {}
        self._values: dict[str, Any] = {}
        self._function: Any = None
        self.result = self._walk(own_class(module).forward, [module])

    def _walk(self, function: Any, values: list[Any]) -> Kinds:
        """The kinds of its result. `values` are those of its first arguments."""
        own, outer = layers_of(function)[-1], (self._function, self._kinds, self._values)
        tree = _tree_of(own)
        self._function, self._kinds = own, {}
        self._values = dict(zip(own.__code__.co_varnames, values, strict=False))
        self._values["labels"] = _GIVEN
        self._open.append(function)
        try:
            self._block(tree.body)
            return self._kinds.get("", _NOTHING)
        finally:
            self._open.pop()
            self._function, self._kinds, self._values = outer

    def _block(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            match node:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, value)
                case ast.Return(ast.expr() as value):
                    self._kinds[""] = self._of(value) | self._kinds.get("", _NOTHING)
                case ast.If(test, body, others):
                    self._branch(test, body, others)
                case ast.With(_, body):
                    self._block(body)
                case ast.FunctionDef(name):
                    codes = (it for it in self._function.__code__.co_consts if type(it) is CodeType)
                    code = next(each for each in codes if each.co_name == name)
                    if not code.co_freevars:
                        self._values[name] = FunctionType(code, self._function.__globals__)
                case ast.Expr(value) | ast.AugAssign(_, _, value) | ast.Assign(_, value):
                    self._read(self._of(value), "an assignment")
                case _:
                    # What code that is not rewritten names is never lazy.
                    for name in (it.id for it in ast.walk(node) if isinstance(it, ast.Name)):
                        self._read(self._kinds.pop(name, _NOTHING), "a loop")

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        kinds, known = self._of(value), self._value(value)
        if isinstance(target, ast.Subscript):
            self._read(self._of(target.value) - _OUTPUT, "setitem")
        self._read(kinds & _OUTPUT if not isinstance(target, ast.Name) else _NOTHING, "")
        for each in target.elts if isinstance(target, ast.Tuple) else [target]:
            if isinstance(each, ast.Name):
                # A variable also has, among its kinds, the name of the one that it was set to.
                self._kinds = {name: it - {each.id} for name, it in self._kinds.items()}
                self._kinds[each.id] = kinds | {value.id} if isinstance(value, ast.Name) else kinds
                if each.id != "labels":
                    self._values[each.id] = known if each is target else MISSING

    def _branch(self, test: ast.expr, body: list[ast.stmt], others: list[ast.stmt]) -> None:
        if (known := self._value(test)) is not MISSING and is_constant(known):
            return self._block(body if known else others)
        before, reason = dict(self._kinds), self.refused.get("head")
        self._block(body)
        first, self._kinds = self._kinds, before
        self._block(others)
        if not reason and "head" in self.refused:
            # Some calls may still fuse it.
            self.doubt = self.refused.pop("head")
        for name, kinds in first.items():
            self._kinds[name] = kinds | self._kinds.get(name, _NOTHING)

    def _value(self, node: ast.expr) -> Any:
        """What it is now, if only names and attributes lead to it."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._function.__code__.co_varnames:
                return self._values.get(name, MISSING)
            case ast.Name(name):
                return self._values.get(name, self._function.__globals__.get(name, MISSING))
            case ast.Attribute(owner, name) if is_super(owner):
                closure = inspect.getclosurevars(self._function).nonlocals
                return getattr(super(closure["__class__"], self.module), name, MISSING)
            case ast.Attribute(owner, name) if name != "training":
                owner = self._value(owner)
                # A property could do anything, so only a setting's may run.
                is_computed = isinstance(getattr(type(owner), name, None), property)
                if owner is not MISSING and not (is_computed and isinstance(owner, nn.Module)):
                    return getattr(owner, name, MISSING)
            case ast.Compare(left, [sign], [ast.Constant(other)]) if type(sign) in _TESTS:
                value = self._value(left)
                if value is not MISSING and (other is None or is_constant(value)):
                    with suppress(TypeError):
                        return _TESTS[type(sign)](value, other)
        return MISSING

    def _of(self, node: ast.expr) -> Kinds:
        match node:
            case ast.Name(name):
                return self._kinds.get(name, _NOTHING)
            case ast.BinOp(left, ast.Add(), right):
                return self._sum(self._of(left) | self._of(right), left, right)
            case ast.BinOp(left, ast.Mult() | ast.Div() as sign, right):
                return self._product(left, right, isinstance(sign, ast.Div))
            case ast.Call():
                return self._call(node)
            case ast.Attribute(_, "logits") | ast.Subscript(_, ast.Constant("logits")):
                self._read(_OUTPUT, "")
        inner = [self._of(it) for it in ast.iter_child_nodes(node) if isinstance(it, ast.expr)]
        if isinstance(node, ast.Subscript):
            is_the_loss = getattr(node.slice, "value", "") in ("loss", 0)
            self._read(inner[0] - _OUTPUT if is_the_loss else inner[0], "getitem")
        return _NOTHING.union(*inner) if isinstance(node, ast.Tuple) else _NOTHING

    def _read(self, kinds: Kinds, reader: str) -> None:
        if kinds >= _OUTPUT and self.found.pop("head", ""):
            self.refused["head"] = "the model's forward reads the logits that it returns"
        if any(_transforms(kinds)):
            self.refused.setdefault("head", f"the model's forward gives the logits to `{reader}`")

    def _sum(self, kinds: Kinds, *terms: ast.expr) -> Kinds:
        if "scaled" in kinds:
            self.found["modulation"] = "a scale and a shift in the norm"
            self._has_a_norm = False
        if "norm's input" in kinds:
            self.found.setdefault("residual", "the residual's gradient in the norm")
        if self._has_a_norm:
            self.refused["residual"] = "none of our norms follows a residual add"
        if not any(isinstance(each, ast.Tuple) for each in terms):
            self._read(kinds, "add")
        return frozenset(["sum"])

    def _product(self, left: ast.expr, right: ast.expr, divides: bool) -> Kinds:
        pairs = [(self._of(left), right), (self._of(right), left)]
        for kinds, other in pairs[: 1 if divides else 2]:
            has_a_sum = "sum" in pairs[0][0] | pairs[1][0] or "+" in ast.unparse(other)
            if any(_transforms(kinds)):
                number = self._value(other)
                if number is MISSING or is_a_factor(number):
                    return _then(kinds, "div" if divides else "mul", number)
                self._read(kinds, "div" if divides else "mul")
            elif not divides and "normed" in kinds and has_a_sum:
                return frozenset(["scaled"])
            elif not divides and (gates := kinds & {"silu", "gelu", "gelu_tanh"}):
                self.found["mlp"] = f'glu, activation="{next(iter(gates))}"'
            elif not divides and "unknown activation" in kinds:
                self.refused["mlp"] = "its activation is neither SiLU nor GELU"
        return _NOTHING

    def _call(self, node: ast.Call) -> Kinds:
        function, name = self._value(node.func), getattr(node.func, "attr", "")
        given = [self._of(each) for each in (*node.args, *(it.value for it in node.keywords))]
        first = given[0] if given else _NOTHING
        self._read(_NOTHING.union(*given) & _OUTPUT, "")
        options = {each.arg: self._value(each.value) for each in node.keywords if each.arg}
        if name == "loss_function":
            for transform in sorted(_transforms(first), key=str)[:1]:
                self.found["head"] = transform.describe()
            return frozenset(["a loss"])
        if isinstance(function, nn.Module):
            return self._module(node, function, given)
        if function is MISSING and isinstance(node.func, ast.Attribute):
            first, constants = self._of(node.func.value), [*map(self._value, node.args)]
            if any(_transforms(first)) and (step := step_of_method(name, constants, options)):
                return _then(first, step, 1.0)
        elif function is torch.tanh:
            return _then(first, "tanh", 1.0)
        elif activation := activations.of(function, options):
            return frozenset([activation])
        elif transformers.makes_a_mask(function):
            self.found["masks"] = "no wait for the GPU in the mask"
        elif inspect.isfunction(function) and rotary.is_hinted(function.__code__):
            self._rotation(node, function, given)
        elif function is not MISSING and not isinstance(function, type):
            return self._follow(node, function)
        if not isinstance(function, type) and name not in ("size", "dim"):
            self._read(_NOTHING.union(first, *given), name or getattr(node.func, "id", "a call"))
        lost = {*_transforms(first), *["normed"] * (name != "transpose")}
        return first - lost if name in _PASSING else _NOTHING

    def _module(self, node: ast.Call, module: Any, given: list[Kinds]) -> Kinds:
        first = given[0] if given else _NOTHING
        self._read(first, type(module).__name__)
        if module is self._head:
            return frozenset([Transform(1.0, None)])
        if self._head is not None and any(each is self._head for each in module.modules()):
            inner = Survey(module, self._head)
            self.holders += [module, *inner.holders]
            return inner.result
        if is_our_norm(module):
            self._has_a_norm = True
            if "sum" in first:
                self.found["residual"] = "residual adds in the norms"
            self._mark(node, "norm's input")
            return frozenset(["normed"])
        if isinstance(module, nn.Linear) or hasattr(module, "in_features"):
            if peft.is_lora(module) or (peft.is_plain(module) and first & _JOINING):
                self.found["linears"] = "one node for linears, their adapters and their norm"
            self._mark(node, "linear's input")
            return frozenset(["linear"])
        if type(module) in (nn.Identity, nn.Dropout):
            return first
        if function := transformers.hub_function(module, self.module):
            self._rotation(node, function, given)
        elif "linear" in first and len(given) == 1 and not module._modules:
            return frozenset([activations.of_module(module) or "unknown activation"])
        return _NOTHING

    def _mark(self, call: ast.Call, kind: str) -> None:
        """Gives a kind to the variable that is the first argument, and to its aliases."""
        if call.args and isinstance(given := call.args[0], ast.Name):
            for name, kinds in {given.id: _NOTHING, **self._kinds}.items():
                if given.id in (name, *kinds):
                    self._kinds[name] = kinds | {kind}

    def _rotation(self, node: ast.Call, function: Any, given: list[Kinds]) -> None:
        if not rotary.is_hinted(function.__code__):
            return
        verdicts: list[Rotation | str] = []
        for call in self._calls(node):
            verdicts.append(rotary.proof(function, *call))
            if isinstance(verdicts[-1], Rotation) or "depends" in verdicts[-1]:
                verdicts.reverse()
                break
        if verdicts and isinstance(rotation := verdicts[0], Rotation):
            has_norms = "normed" in given[0] and rotation.pairs != "regrouped"
            words = ["rope", *["interleaved"] * (rotation.pairs != "halves")]
            self.found["rope"] = ", ".join(words + ["with the norms of q and k"] * has_norms)
        elif verdicts:
            self.refused["rope"] = str(verdicts[0])

    def _calls(self, node: ast.Call) -> Iterator[Call]:
        """The forms that it may have. Only a real call shows the ranks of its tensors."""
        places: list[object] = []
        for each in (*node.args, *(keyword.value for keyword in node.keywords)):
            known = self._value(each)
            is_known = known is not MISSING and is_constant(known)
            places += [known] if is_known else [TENSOR] * (1 + isinstance(each, ast.Starred))
        if places.count(TENSOR) == 2:
            places[places.index(TENSOR, places.index(TENSOR) + 1)] = PAIR
        keywords = tuple(each.arg or "" for each in node.keywords)
        calls = (Call(tuple(places), keywords, *ranks) for ranks in _RANKS)
        return (each for each in calls if each.head_count() in (1, 2))

    def _follow(self, node: ast.Call, callee: Any) -> Kinds:
        """Into a method of the module, or a callable object that it holds."""
        values = [self._value(each) for each in node.args]
        if inspect.ismethod(callee):
            callee, values = callee.__func__, [callee.__self__, *values]
        elif not inspect.isroutine(callee):
            callee, values = type(callee).__call__, [callee, *values]
        takes_module = any(each is self.module for each in values[:2])
        if not takes_module or not inspect.isfunction(callee) or callee in self._open:
            return _NOTHING
        before = dict(self.found), len(self.holders)
        try:
            kinds = self._walk(callee, values)
        except Unproven:
            return _NOTHING
        if before != (self.found, len(self.holders)) or any(_transforms(kinds)):
            self.follows.add(callee.__qualname__)
        is_spent = "head" in self.found.keys() - before[0].keys() and kinds != {"a loss"}
        return kinds | _OUTPUT if is_spent else kinds


def _transforms(kinds: Kinds) -> Iterator[Transform]:
    return (each for each in kinds if isinstance(each, Transform))


def _then(kinds: Kinds, step: str, number: Any) -> Kinds:
    found = (each.then(step, 1.0 if number is MISSING else number) for each in _transforms(kinds))
    return frozenset(filter(None, found))
