"""Rewrites a forward so that its calls and its arithmetic pass through a `Scope`.

    h = residual + h                    h = hold(add(take(residual), take(h)))
    return self.mlp(self.norm(h))       return call(self.mlp, call(self.norm, take(h)))

The statements and the control flow stay the model's own. A scope may answer with a lazy value, and
the rewritten code keeps that from everyone else: it lives only in a local variable or as an operand
of the scope, any other use computes it, and so does any statement that could change what it means.

The code is walked backwards, so that each use of a variable can tell the scope which others follow.
"""

import ast
import dataclasses
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any, Final

from .lazy import ADDED, READ, RETURNED
from .source import function_of, tree_of

# The keyword by which a rewritten function takes its scope.
SCOPE: Final = "_rowfuse_scope"

_OPERATORS: Final = {ast.Add: "add", ast.Mult: "mul", ast.Div: "div"}
_METADATA: Final = {"shape", "size", "dim", "ndim", "dtype", "device"}
_COMPREHENSIONS: Final = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_REWRITTEN: Final = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Assert, ast.Raise),
    *(ast.If, ast.With, ast.Return, ast.Pass),
)
_KEYS: Final = count()


def rewritten(function: FunctionType) -> FunctionType:
    tree = tree_of(function)
    rewriter = _Rewriter(function, tree)
    body = rewriter.block(tree.body)
    for each in (*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs)[1:]:
        body.insert(0, ast.copy_location(rewriter.rebinding(each.arg), tree.body[0]))
    tree.body = body
    tree.args.kwonlyargs.append(ast.arg(SCOPE))
    tree.args.kw_defaults.append(None)
    return function_of(tree, function)


def _scope(method: str, *arguments: Any) -> ast.Call:
    given = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(ast.Name(SCOPE, ast.Load()), method, ast.Load()), given, [])  # type: ignore[arg-type]


def _if_lazy(variable: ast.Name, call: ast.Call) -> ast.expr:
    """`call`, for a variable that holds a lazy value. Most do not, and the test is quicker."""
    kind = ast.Attribute(variable, "__class__", ast.Load())
    every_kind = ast.Attribute(ast.Name(SCOPE, ast.Load()), "lazy", ast.Load())
    return ast.IfExp(ast.Compare(kind, [ast.In()], [every_kind]), call, variable)


def _flush() -> ast.stmt:
    return ast.Expr(_scope("flush"))


def is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super"


def _pinned(tree: ast.FunctionDef) -> set[str]:
    """The variables that never hold a lazy value, since code that is not rewritten names them."""
    pinned = {each.arg for each in (*tree.args.posonlyargs, *tree.args.args)[:1]}
    pinned |= {each.arg for each in (tree.args.vararg, tree.args.kwarg) if each}
    for node in ast.walk(ast.Module(tree.body, [])):
        part = getattr(node, "optional_vars", None)
        if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)) or (
            isinstance(node, ast.stmt) and not isinstance(node, _REWRITTEN)
        ):
            part = node
        if part is not None:
            pinned |= {each.id for each in ast.walk(part) if isinstance(each, ast.Name)}
    return pinned


class _Rewriter:
    def __init__(self, function: FunctionType, tree: ast.FunctionDef) -> None:
        self._globals = function.__globals__
        names = set(function.__code__.co_varnames) - _pinned(tree)
        self._keys = {name: next(_KEYS) for name in names if not name.startswith("__")}
        # For each variable, the kinds of use that may follow the place that has been reached.
        self._later: dict[str, int] = {}
        self._context_depth = 0

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for node in reversed(statements):
            done[:0] = [ast.copy_location(each, node) for each in self._statement(node)]
        return done

    def rebinding(self, name: str) -> ast.stmt:
        variable = ast.Name(name, ast.Load())
        held = _if_lazy(variable, self._held(name, variable))
        return ast.Assign([ast.Name(name, ast.Store())], held)

    def _held(self, name: str, value: ast.expr) -> ast.Call:
        if name not in self._keys:
            return _scope("force", value)
        return _scope("hold", value, self._keys[name], self._later.pop(name, 0))

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                return self._assignment(target, value)
            case ast.AugAssign(ast.Name(name), _, _):
                node.value = self._eager(node.value)
                forced = self._eager(ast.Name(name, ast.Load()))
                return [_flush(), ast.Assign([ast.Name(name, ast.Store())], forced), node]
            case ast.If():
                return [self._branching(node)]
            case ast.With():
                self._context_depth += 1
                node.body = [*self.block(node.body), _flush()]
                self._context_depth -= 1
                for item in reversed(node.items):
                    item.context_expr = self._eager(item.context_expr)
                return [_flush(), node]
            case ast.Return(value):
                self._later = {}
                result = self._returned(value or ast.Constant(None), stays_lazy=True)
                return [ast.Return(_scope("settle", result) if self._context_depth else result)]
            case ast.Expr() | ast.Assert() | ast.Raise() | ast.Pass():
                return [self._with_eager_children(node)]
            case ast.Assign() | ast.AugAssign():
                return [_flush(), self._with_eager_children(node)]
        return [_flush(), node]

    def _assignment(self, target: ast.expr, value: ast.expr) -> list[ast.stmt]:
        match target:
            case ast.Name(name):
                rewrite: Any = self._lazy
                if self._later.get(name) == RETURNED:
                    rewrite = partial(self._returned, stays_lazy=not isinstance(value, ast.Tuple))
                held: Any = self._held(name, value)
                held.args[0] = rewrite(value)
                return [ast.Assign([target], held)]
            case ast.Tuple(items) if all(isinstance(each, ast.Name) for each in items):
                holds = [self.rebinding(name) for name in {each.id for each in items}]  # type: ignore[attr-defined]
                parts = _scope("unpack", self._several(value, READ))
                return [ast.Assign([target], parts), *holds]
        return [_flush(), self._with_eager_children(ast.Assign([target], value))]

    def _branching(self, node: ast.If) -> ast.If:
        after, entering = self._later, []
        for body in (node.body, node.orelse):
            self._later = dict(after)
            body[:] = self.block(body)
            entering.append(self._later)
        first, second = entering
        self._later = {name: first.get(name, 0) | second.get(name, 0) for name in first | second}
        for body, later in zip((node.body, node.orelse), entering, strict=True):
            fewer = [name for name, uses in self._later.items() if later.get(name, 0) != uses]
            if pairs := tuple((self._keys[name], later.get(name, 0)) for name in fewer):
                body.insert(0, ast.Expr(_scope("narrow", pairs)))
        node.test = self._eager(node.test)
        return node

    def _is_variable(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self._keys and type(node.ctx) is ast.Load

    def _may_be_lazy(self, node: Any) -> bool:
        if isinstance(node, ast.BinOp):
            return type(node.op) in _OPERATORS
        match node:
            case ast.Subscript(
                it, ast.Tuple([ast.Constant(rest), ast.Slice(step=None)]), ast.Load()
            ):
                return rest is ... and self._is_variable(it)
        return self._is_variable(node) or (isinstance(node, ast.Call) and not is_super(node))

    def _note(self, name: str, use: int) -> int:
        later = self._later.get(name, 0)
        self._later[name] = later | use
        return later

    def _lazy(self, node: Any, use: int = READ) -> ast.expr:
        """An expression whose value goes straight to the scope."""
        result: ast.expr
        if not self._may_be_lazy(node):
            result = self._eager(node)
        elif isinstance(node, ast.Name):
            take = _scope("take", self._keys[node.id], use, self._note(node.id, use))
            take.func = ast.Attribute(node, "take", ast.Load())
            result = _if_lazy(node, take)
        elif isinstance(node, ast.BinOp):
            use = ADDED if isinstance(node.op, ast.Add) else READ
            right = self._lazy(node.right, use)
            result = _scope(_OPERATORS[type(node.op)], self._lazy(node.left, use), right)
        elif isinstance(node, ast.Subscript):
            bounds = node.slice.elts[1]  # type: ignore[attr-defined]
            stop, start = (it and self._eager(it) for it in (bounds.upper, bounds.lower))
            result = _scope("columns", self._lazy(node.value), start, stop)
        else:
            result = self._call(node)
        return ast.copy_location(result, node)

    def _call(self, node: ast.Call) -> ast.expr:
        function = node.func
        for keyword in reversed(node.keywords):
            keyword.value = (self._lazy if keyword.arg else self._eager)(keyword.value)
        arguments = [self._lazy(each) for each in reversed(node.args)][::-1]
        owner, name = getattr(function, "value", None), getattr(function, "attr", "__")
        is_plain = name not in _METADATA and not name.startswith("__")
        is_unary = len(arguments) == 1 and type(arguments[0]) is not ast.Starred
        if is_plain and self._may_be_lazy(owner):
            call = _scope("method", self._lazy(owner), name, *arguments)
        elif is_plain and getattr(owner, "id", "") == "self" and is_unary and not node.keywords:
            call = _scope("child", owner, name, *arguments)
        else:
            call = _scope("call", self._eager(function), *arguments)
        call.keywords = node.keywords
        return call

    def _several(self, node: ast.expr, use: int) -> ast.expr:
        if not isinstance(node, ast.Tuple):
            return self._lazy(node, use)
        return _scope("several", *[self._lazy(each, use) for each in reversed(node.elts)][::-1])

    def _eager(self, node: Any) -> Any:
        """An expression that has the value that it had in the model's code."""
        match node:
            case ast.Name(name) if self._is_variable(node):
                self._note(name, READ)
                return _if_lazy(node, _scope("force", node))
            case ast.Attribute(it, name, ast.Load()) if name in _METADATA and self._is_variable(it):
                node.value = _scope("peek", it, name == "dtype")
                return node
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return node
            case ast.Lambda():
                return node
        if isinstance(node, _COMPREHENSIONS):
            return ast.BoolOp(ast.Or(), [_scope("flush"), node])
        if self._may_be_lazy(node):
            return ast.copy_location(_scope("force", self._lazy(node)), node)
        return self._with_eager_children(node)

    def _with_eager_children(self, node: Any) -> Any:
        def rewrite(child: object) -> object:
            return self._eager(child) if isinstance(child, ast.expr) else child

        for field, value in reversed(list(ast.iter_fields(node))):
            is_list = isinstance(value, list)
            setattr(node, field, [*map(rewrite, value[::-1])][::-1] if is_list else rewrite(value))
        return node

    def _returned(self, node: Any, stays_lazy: bool = False, in_output: bool = False) -> Any:
        """An expression that only goes to the caller, where None may stand for spent logits."""
        parts: list[tuple[Any, Any]]
        match node:
            case ast.Tuple() if stays_lazy:
                return self._several(node, RETURNED)
            case ast.Tuple(items):
                parts = [(items, index) for index in range(len(items))]
            case ast.BinOp(ast.Tuple(), ast.Add(), _) | ast.BinOp(_, ast.Add(), ast.Tuple()):
                parts = [(vars(node), "left"), (vars(node), "right")]
            case ast.IfExp():
                parts = [(vars(node), "body"), (vars(node), "orelse")]
            case ast.Dict(keys, values) if all(isinstance(it, ast.Constant) for it in keys):
                parts = [(values, index) for index in range(len(values))]
            case ast.Call(ast.Name(name), given, named) if self._is_record(name):
                parts = [(given, index) for index in range(len(given))]
                parts += [(vars(each), "value") for each in named]
                in_output = hasattr(self._globals.get(name), "to_tuple")
            case _:
                value = self._lazy(node, RETURNED)
                is_done = stays_lazy or not self._may_be_lazy(node)
                return value if is_done else _scope("give", value, in_output)
        for holder, key in reversed(parts):
            holder[key] = self._returned(holder[key], False, in_output and type(node) is ast.Call)
        if isinstance(node, ast.IfExp):
            node.test = self._eager(node.test)
        return node

    def _is_record(self, name: str) -> bool:
        kind = self._globals.get(name, dict if name == "dict" else None)
        is_plain = dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__")
        return isinstance(kind, type) and (issubclass(kind, dict | tuple) or is_plain)
