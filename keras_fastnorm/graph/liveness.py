"""Liveness analysis: finds the last use of each local variable in a user's function.

A graph must compute every result that Python still holds when it ends. So attention's scores can be
fused away only if their variable lets go of them after its last use.
"""

import ast
import collections

_SIMPLE = (ast.Assign, ast.Return, ast.Expr)
# The code inside these may run later, or more than once.
_SCOPES = (ast.Lambda, ast.FunctionDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def last_uses(function: ast.FunctionDef, names: set[str]) -> set[ast.Name]:
    """The reads and assignments after which nothing reads that value of one of these variables."""
    inner = [x for top in function.body for x in ast.walk(top) if isinstance(x, _SCOPES)]
    names = names - {x.id for scope in inner for x in ast.walk(scope) if isinstance(x, ast.Name)}
    found: set[ast.Name] = set()
    _visit(function.body, set(), found)
    return {name for name in found if name.id in names}


def _visit(block: list[ast.stmt], live: set[str], found: set[ast.Name]) -> set[str]:
    """Returns the variables live before a block, given those live after. Adds to `found`."""
    for statement in reversed(block):
        if isinstance(statement, ast.If):
            branches = [_visit(each, live, found) for each in (statement.body, statement.orelse)]
            live = {x.id for x in _names(statement.test)}.union(*branches)
        elif isinstance(statement, _SIMPLE):
            live = _visit_simple(statement, live, found)
        else:  # in a loop or under a handler, any name may be read again
            live = live | {x.id for x in _names(statement)}
    return live


def _visit_simple(statement: ast.stmt, live: set[str], found: set[ast.Name]) -> set[str]:
    targets = [x for target in getattr(statement, "targets", ()) for x in _names(target)]
    assigned = [x for x in targets if isinstance(x.ctx, ast.Store)]
    found.update(x for x in assigned if x.id not in live)
    live = set() if isinstance(statement, ast.Return) else live - {x.id for x in assigned}
    reads = [x for x in _names(statement) if isinstance(x.ctx, ast.Load)]
    counts = collections.Counter(x.id for x in reads)
    found.update(x for x in reads if counts[x.id] == 1 and x.id not in live and x not in targets)
    return live | set(counts)


def _names(node: ast.AST) -> list[ast.Name]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Name)]
