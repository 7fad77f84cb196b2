"""The operations that a module or a function performs, recorded by torch.fx and written as one would by hand."""

import ast
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch

from torchpipes.graph.recipe import output_of
from torchpipes.origins import is_from_torch, is_ours
from torchpipes.runtime.borrowing import needed_by
from torchpipes.runtime.internals import children_of
from torchpipes.runtime.randomness import generators, seeded


class Unwritable(Exception):
    """Something has no form as source text."""


class Recording(NamedTuple):
    """The text of a function, and the values of the global names that it may use."""

    text: str
    scope: dict[str, Any]


def record_method(module: torch.nn.Module) -> Recording:
    """A module's `forward`. Tensors that it makes become attributes of the module, so pass a copy."""
    graph = _traced(module)
    for node in graph.nodes:
        if node.target is output_of:
            result, position, node.name = node.args  # the variable takes the channel's name
            if not _may_be_dict(result, module):
                node.target, node.args = operator.getitem, (result, position)
    definition, scope = _definition(graph, module)
    return Recording(ast.unparse(definition), scope)


def record_function(function: Callable[..., Any], name: str) -> Recording:
    """A function of tensors, under a new name."""
    graph = _traced(function)
    if _reads_tensors(graph):
        raise Unwritable(f"{name} holds a tensor")
    definition, scope = _definition(graph, None)
    definition.name = name
    del definition.args.args[0]  # self
    return Recording(ast.unparse(definition), scope)


def shallow_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A module with the same weights and children. `copy.copy` refuses parametrized ones."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def is_inlined(module: torch.nn.Module) -> bool:
    """Whether a module is one of our weightless helpers, whose operations are written in place of a call."""
    if not is_ours(module) or module.state_dict() or any(module.children()):
        return False
    try:  # a user's function inside may branch on its input, or hold a tensor
        return not hasattr(module, "function") or not _reads_tensors(_traced(shallow_copy(module)))
    except Unwritable:
        return False


class _Tracer(torch.fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return not is_inlined(module)

    def create_node(self, *args: Any, **kwargs: Any) -> torch.fx.Node:
        if not torch.is_grad_enabled():
            raise Unwritable("its no_grad would be lost")
        return super().create_node(*args, **kwargs)


def _refuse_function(kind: type, *args: Any, **kwargs: Any) -> NoReturn:
    raise Unwritable(f"the backward of {kind.__name__} would be lost")


def _traced(target: Callable[..., Any]) -> torch.fx.Graph:
    # fx would record only the forward of an autograd function. The base class also catches an `apply` bound earlier.
    refusal: Any = classmethod(_refuse_function)
    no_functions = mock.patch.object(torch.autograd.Function.__base__, "apply", refusal)
    with seeded(0, borrowing=needed_by(target)), torch.enable_grad(), no_functions:
        before = generators().torch.get_state()
        try:
            graph = _Tracer().trace(target)
        except Exception as error:
            raise Unwritable(f"it cannot be traced ({error})") from error
        if not torch.equal(before, generators().torch.get_state()):
            raise Unwritable("tracing would turn its random numbers into constants")
    return graph


def _reads_tensors(graph: torch.fx.Graph) -> bool:
    return any(node.op == "get_attr" for node in graph.nodes)


def _may_be_dict(node: torch.fx.Node, root: torch.nn.Module) -> bool:
    return node.op == "call_module" and not is_from_torch(type(root.get_submodule(str(node.target))))


def _definition(graph: torch.fx.Graph, root: torch.nn.Module | None) -> tuple[ast.FunctionDef, dict[str, Any]]:
    for node in graph.nodes:
        node.type = None
    code = graph.python_code("self")
    [definition] = (statement for statement in ast.parse(code.src).body if isinstance(statement, ast.FunctionDef))
    # fx's long names of our own functions would mention this package.
    renamed = {name: output_of.__name__ for name, value in code.globals.items() if value is output_of}
    scope = {renamed.get(name, name): value for name, value in code.globals.items()}
    return ast.fix_missing_locations(_Tidier(root, renamed).visit(definition)), scope


class _Tidier(ast.NodeTransformer):
    """Removes what fx writes for the interpreter's sake."""

    def __init__(self, root: torch.nn.Module | None, renamed: dict[str, str]) -> None:
        self._root, self._renamed = root, dict(renamed)

    def visit_Assign(self, node: ast.Assign) -> Any:
        match node:
            case ast.Assign(value=ast.Constant(None)):  # frees memory early
                return None
            case ast.Assign([ast.Name(alias)], ast.Name("input")):  # avoids a built-in's name
                self._renamed[alias] = "input"
                return None
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Name(self._renamed.get(node.id, node.id), node.ctx)

    def visit_Call(self, node: ast.Call) -> Any:
        match self.generic_visit(node):
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(key))]) if self._is_position(owner, key):
                return ast.Subscript(owner, ast.Constant(int(key)))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        index = node.slice
        node.slice = ast.Tuple(list(map(_plain, index.elts))) if isinstance(index, ast.Tuple) else _plain(index)
        return node

    def _is_position(self, owner: ast.expr, key: str) -> bool:
        container = eval(ast.unparse(owner), {"self": self._root}) if key.isdigit() else None
        return container is not None and is_numbered(container)


def is_numbered(module: torch.nn.Module) -> bool:
    """Whether a module is a plain list of modules."""
    is_list = type(module) in (torch.nn.ModuleList, torch.nn.Sequential)
    return is_list and all(name == str(number) for number, name in enumerate(children_of(module)))


def _plain(index: ast.expr) -> ast.expr:
    """`1:` for `slice(1, None, None)`, and `...` for `Ellipsis`."""
    match index:
        case ast.Call(ast.Name("slice"), [_, _, _] as bounds):
            return ast.Slice(*(None if ast.unparse(bound) == "None" else bound for bound in bounds))
        case ast.Name("Ellipsis"):
            return ast.Constant(...)
    return index
