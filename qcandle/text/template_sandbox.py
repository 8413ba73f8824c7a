"""Jinja's sandbox keeps a template from reaching out. This one also keeps it within a `Budget`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from qcandle.text import template_costs as costs
from qcandle.text.template_budget import Budget

BUDGET = ContextVar[Budget]("budget")
MAX_NODES = 60_000  # since Python's compiler cannot be interrupted either
_BUILT_IN = (str, bytes, int, float, list, tuple, dict, set, range, MappingView, type)


class _Namespace(Namespace):
    """The one value that a template can change after it was measured, so printing it must not show its contents."""

    def __repr__(self) -> str:
        return "<Namespace>"


def _timed(items: Iterable[Any], budget: Budget) -> Iterator[Any]:
    for item in items:
        yield budget.admit(item)


def _listed(value: Any, budget: Budget) -> Any:
    if not isinstance(value, Iterator):
        return value
    items = []
    size = 0
    for item in value:
        size += budget.size([item])
        budget.check_size(size, "a sequence")
        items.append(item)
    return items


def _spend(
    name: str, estimate: costs.Estimate, action: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    budget = BUDGET.get()
    if estimate in costs.NEED_EVERY_ITEM:
        arguments = [_listed(argument, budget) for argument in arguments]
        options = {key: _listed(option, budget) for key, option in options.items()}
    budget.check_size(estimate(budget.size, *arguments, **options), name)
    result = action(*arguments, **options)
    if isinstance(result, Iterator) and not isinstance(result, LoopContext):
        return budget.admit(_timed(result, budget), made_from=(*arguments, *options.values()))
    return budget.admit(result)


def _metered(name: str, estimate: costs.Estimate, function: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context  # which also stops Jinja from calling it while it compiles
    def metered(context: Context, /, *arguments: Any, **options: Any) -> Any:
        return _spend(name, estimate, partial(context.call, function), arguments, options)

    return metered


@pass_context
def _made(context: Context, value: Any) -> Any:
    return BUDGET.get().admit(value)


@pass_context
def _seen(context: Context, value: Any) -> Any:
    return BUDGET.get().admit_unmeasured(value)


@pass_context
def _written(context: Context, value: Any) -> Any:
    text = value if isinstance(value, str) else str(value)
    BUDGET.get().write(text)
    return text


def _through(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Metering(NodeTransformer):
    """Passes through filters what Jinja would compile to bare Python: literals, slices, `~`, comparisons and loops."""

    _visited = 0

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self._visited += 1
        if self._visited > MAX_NODES:
            raise SecurityError(f"it has more than the limit of {MAX_NODES} names, constants and operations")
        node = super().generic_visit(node)
        match node:
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _through("_made", node)
            case nodes.Concat():
                return _through("join", _through("_made", nodes.List(node.nodes, lineno=node.lineno)))
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("_seen", node)
            case nodes.Operand():
                node.expr = _through("_seen", node.expr)
            case nodes.For():
                node.test = _through("_seen", node.test) if isinstance(node.test, nodes.Expr) else None
                node.body.insert(0, nodes.ExprStmt(_through("_seen", nodes.Const(None, lineno=node.lineno))))
        return node


class Sandbox(ImmutableSandboxedEnvironment):
    """Its templates compile and run only while `BUDGET` is set."""

    intercepted_binops = frozenset(costs.OPERATORS)

    def __init__(
        self,
        extensions: Sequence[type[Extension]],
        filters: Mapping[str, Callable[..., Any]],
        functions: Mapping[str, Callable[..., Any]],
    ) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False, finalize=_written
        )
        every_filter: dict[str, Any] = {**self.filters, **filters}
        every_test: dict[str, Any] = self.tests
        self.filters = {name: _metered(name, costs.FILTERS[name], call) for name, call in every_filter.items()}
        self.filters |= {"_made": _made, "_seen": _seen}
        self.tests = {
            name: _metered(name, costs.TESTS.get(name, costs.linear), call) for name, call in every_test.items()
        }
        del self.globals["lipsum"]  # filler text, of any length
        self.globals |= {"namespace": _Namespace, **functions}
        self._function_names = {id(function): name for name, function in self.globals.items()}

    def metered_template(self, source: str) -> Template:
        return self.from_string(_Metering().visit(self.parse(source)).set_environment(self))

    def concat(self, pieces: Iterable[str]) -> str:
        budget = BUDGET.get()
        kept = []
        size = 0
        for piece in pieces:
            size += len(piece)
            budget.check_size(size, "its output")
            kept.append(piece)
        return budget.admit("".join(kept))

    def getitem(self, obj: Any, argument: Any) -> Any:
        BUDGET.get().check_clock()
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _spend(operator, costs.OPERATORS[operator], self.binop_table[operator], (left, right), {})

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        scopes = {key: options.pop(key) for key in ("_loop_vars", "_block_vars") if key in options}
        action = partial(super().call, context, function, **scopes)
        is_bound = hasattr(function, "__self__")
        method = function if is_bound else getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`
        if name := self._function_names.get(id(function)):
            return _spend(name, costs.FUNCTIONS[name], action, arguments, options)
        if isinstance(owner := getattr(method, "__self__", None), _BUILT_IN):

            def without_owner(_: Any, /, *rest: Any, **named: Any) -> Any:
                return action(*rest, **named)

            return _spend(method.__name__, costs.METHODS[method.__name__], without_owner, (owner, *arguments), options)
        return _spend("a call", costs.linear, action, arguments, options)  # a macro, or the caller's own function
