"""Rewrites a user's function so that its calls and its arithmetic can be recorded.

    x = ops.relu(self.norm(x) + y)      becomes, with R for `subclassed.Runtime`,
    x = R.call(ops.relu, R.operate(add, R.call(self.norm, x), y))

The function still runs in Python from top to bottom. A recorded result is lazy, and may stand
only in a local variable, a list or tuple that the function writes out, or another recorded call.
Everywhere else the rewritten code asks for the real tensor first. So a lazy result never reaches
a framework, an attribute or any other code.
"""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import types
from collections.abc import Iterator
from typing import Any

from keras_fastnorm.graph import liveness

RUNTIME = "_keras_fastnorm_runtime"
_WRAPPER = "_keras_fastnorm_wrapper"
_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and_",
}
_READ_THE_FRAME = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "_getframe"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ANNOTATIONS = __future__.annotations.compiler_flag


@functools.lru_cache(maxsize=4096)
def rewritten(code: types.CodeType, filename: str) -> types.CodeType | str:
    """The rewritten code, with `RUNTIME` as an extra free variable; or why there is none."""
    if code.co_flags & _SUSPENDS or code.co_name == "<lambda>":
        return "is a generator or a lambda"
    if _READ_THE_FRAME.intersection(code.co_names):
        return "looks at its own variables"
    found = _definition(code, filename)
    if found is None:
        return "has no source file, or one that has changed since it was loaded"
    definition, class_name = found
    last_uses = liveness.last_uses(definition, set(code.co_varnames) - set(code.co_cellvars))
    definition.body = _Rewriter({*code.co_varnames, *code.co_cellvars}, last_uses).block(
        definition.body
    )
    definition.decorator_list = []
    # The wrapping class keeps private names mangled, and the wrapper keeps free variables free.
    inner = f"class {class_name}: pass" if class_name else "pass"
    module: Any = ast.parse(f"def {_WRAPPER}({', '.join((RUNTIME, *code.co_freevars))}):\n {inner}")
    holder = module.body[0].body[0] if class_name else module.body[0]
    holder.body = [definition]
    # Else the names of the function and of its class would become variables of the wrapper.
    if (name := class_name or definition.name) not in code.co_freevars:
        module.body[0].body.insert(0, ast.Global([name]))
    compiled = _compiled(ast.fix_missing_locations(module), code)
    return next(each for each in _codes(compiled) if each.co_name == code.co_name)


def _compiled(module: ast.Module, like: types.CodeType) -> types.CodeType:
    flags = like.co_flags & _ANNOTATIONS
    code: types.CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    return code


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield inner
            yield from _codes(inner)


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _definition(code: types.CodeType, filename: str) -> tuple[ast.FunctionDef, str] | None:
    """A copy of the function's tree and its class's name, if that compiles to the same code."""
    module = _parsed("".join(linecache.getlines(filename)))
    for statement in module.body if module else ():
        for definition, class_name in _functions(statement, ""):
            first = min([definition.lineno, *(each.lineno for each in definition.decorator_list)])
            if (definition.name, first) != (code.co_name, code.co_firstlineno):
                continue
            # A notebook compiles each statement by itself, which can give other instructions.
            for whole in (ast.Module([statement], []), module):
                try:
                    if whole and code in _codes(_compiled(whole, code)):
                        return copy.deepcopy(definition), class_name
                except SyntaxError:
                    pass
    return None


def _functions(node: ast.AST, class_name: str) -> Iterator[tuple[ast.FunctionDef, str]]:
    if isinstance(node, ast.FunctionDef):
        yield node, class_name
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _functions(
                child, node.name if isinstance(node, ast.ClassDef) else class_name
            )


def _runtime(name: str, at: Any, *args: Any, keywords: Any = ()) -> ast.Call:
    method = ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())
    call = ast.Call(method, list(args), list(keywords))
    for node in (call, method, method.value):
        ast.copy_location(node, at)
    return call


def _flush(at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Expr(_runtime("flush", at)), at)


def _release(name: Any) -> tuple[ast.Name, ast.Call]:
    """The target and the value of `name = R.released(name)`."""
    return ast.Name(name.id, ast.Store()), _runtime("released", name, ast.Name(name.id, ast.Load()))


class _Unrecorded(ast.NodeTransformer):
    """Rewrites code that is not recorded: each read of a local variable gets its real value."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def visit_Name(self, node: ast.Name) -> Any:
        is_read = isinstance(node.ctx, ast.Load) and node.id in self.names
        return _runtime("real", node, node) if is_read else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or node.target.id not in self.names:
            return node
        value = _runtime("real", node, ast.Name(node.target.id, ast.Load()))
        return [ast.copy_location(ast.Assign([node.target], value), node), node]

    def visit_match_case(self, node: Any) -> Any:
        pattern, node.pattern = node.pattern, None  # a pattern can't contain calls
        self.generic_visit(node)
        node.pattern = pattern
        return node


class _Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value is real, and `lazy` one whose value needn't be."""

    def __init__(self, names: set[str], last_uses: set[ast.Name]) -> None:
        self._names, self._unrecorded, self._last_uses = names, _Unrecorded(names), last_uses

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in statements for new in self._statement(statement)]

    def _statement(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.Return | ast.Expr):
            node.value = node.value and self.lazy(node.value)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            return self._assignment(node)
        elif isinstance(node, ast.AugAssign) and self._is_local(node.target):
            if type(node.op) not in _OPERATORS or not isinstance(node.target, ast.Name):
                return self._as_it_is(node)
            name = ast.Constant(_OPERATORS[type(node.op)])
            old = ast.Name(node.target.id, ast.Load())
            value = _runtime("update", node, name, old, self.lazy(node.value))
            return [ast.copy_location(ast.Assign([node.target], value), node)]
        elif isinstance(node, ast.If | ast.While):
            node.test = self.visit(node.test)
            node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        elif isinstance(node, ast.For) and self._is_local(node.target):
            node.iter = self.visit(node.iter)
            node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        elif isinstance(node, ast.With):
            # The context may be a gradient tape or a device scope, so flush on entry and on exit.
            node.items = [self._unrecorded.visit(item) for item in node.items]
            body = self.block(node.body)
            node.body = [ast.copy_location(ast.Try(body, [], [], [_flush(node)]), node)]
            return [_flush(node), node]
        elif isinstance(node, ast.Assert | ast.Raise):
            self.generic_visit(node)
        elif not isinstance(node, ast.Pass | ast.Break | ast.Continue | ast.Global | ast.Nonlocal):
            return self._as_it_is(node)
        return [node]

    def _as_it_is(self, node: ast.stmt) -> list[ast.stmt]:
        new = self._unrecorded.visit(node)
        return [_flush(node), *(new if isinstance(new, list) else [new])]

    def _assignment(self, node: Any) -> list[ast.stmt]:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value is None:
            return [node]
        if all(isinstance(target, ast.Name) and self._is_local(target) for target in targets):
            node.value = self.lazy(node.value)
        elif len(targets) == 1 and self._is_local(targets[0]):
            node.value = _runtime("unpacked", node, self.lazy(node.value))
        else:  # a recorded call must not see a change that comes after it
            node.value = _runtime("stored", node, self.lazy(node.value))
            for target in targets:
                self._unrecorded.generic_visit(target)
        unread = [
            _release(x) for target in targets for x in ast.walk(target) if x in self._last_uses
        ]
        return [node, *(ast.copy_location(ast.Assign([x], value), node) for x, value in unread)]

    def _is_local(self, target: ast.AST) -> bool:
        """Whether it is a local variable, or a flat tuple of them."""
        names = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
        return all(isinstance(name, ast.Name) and name.id in self._names for name in names)

    def lazy(self, node: Any) -> Any:
        if node in self._last_uses:  # (x, x := R.released(x))[0]
            both = ast.Tuple([node, ast.NamedExpr(*_release(node))], ast.Load())
            return ast.copy_location(ast.Subscript(both, ast.Constant(0), ast.Load()), node)
        if isinstance(node, ast.Name):
            return node
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Name) and node.func.id == "super":  # it reads its frame
                return self._unrecorded.visit(node)
            for keyword in node.keywords:
                keyword.value = (self.lazy if keyword.arg else self.visit)(keyword.value)
            args = self.visit(node.func), *map(self.lazy, node.args)
            return _runtime("call", node, *args, keywords=node.keywords)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            name = ast.Constant(_OPERATORS[type(node.op)])
            return _runtime("operate", node, name, self.lazy(node.left), self.lazy(node.right))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return _runtime("operate", node, ast.Constant("neg"), self.lazy(node.operand))
        if isinstance(node, ast.Subscript):
            index = ast.Subscript(_runtime("index", node), self.visit(node.slice), ast.Load())
            ast.copy_location(index, node)
            return _runtime("operate", node, ast.Constant("getitem"), self.lazy(node.value), index)
        if isinstance(node, ast.List | ast.Tuple):
            node.elts = list(map(self.lazy, node.elts))
        elif isinstance(node, ast.Starred):
            node.value = _runtime("unpacked", node, self.lazy(node.value))
        elif isinstance(node, ast.IfExp):
            node.test = self.visit(node.test)
            node.body, node.orelse = self.lazy(node.body), self.lazy(node.orelse)
        elif isinstance(node, ast.ListComp) and all(self._is_plain(g) for g in node.generators):
            for generator in node.generators:
                self.generic_visit(generator)
            node.elt = self.lazy(node.elt)
        else:
            return self._real_only(node)
        return node

    @staticmethod
    def _is_plain(generator: ast.comprehension) -> bool:
        targets = ast.walk(generator.target)
        return not any(isinstance(each, ast.Attribute | ast.Subscript) for each in targets)

    def _real_only(self, node: Any) -> Any:
        if isinstance(node, ast.Attribute):
            node.value = _runtime("holder", node, self.lazy(node.value), ast.Constant(node.attr))
        elif isinstance(node, ast.Compare) and _is_test_for_none(node):
            node.left = self.lazy(node.left)
        elif isinstance(node, ast.Lambda | ast.GeneratorExp | ast.ListComp):  # it may run later
            return self._unrecorded.visit(node)
        else:
            return self.generic_visit(node)
        return node

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Name):
            return self._unrecorded.visit(node)
        if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
            return self.generic_visit(node)
        if isinstance(node, ast.Tuple):  # as an index, it may hold slices
            return self.generic_visit(node)
        may_be_lazy = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.List, ast.IfExp)
        if isinstance(node, (*may_be_lazy, ast.ListComp, ast.Attribute)):
            return _runtime("real", node, self.lazy(node))
        return self._real_only(node)


def _is_test_for_none(node: ast.Compare) -> bool:
    other = node.comparators[0]
    is_none = isinstance(other, ast.Constant) and other.value is None
    return is_none and len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot)
