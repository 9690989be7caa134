"""The Python API. Griffe reads it from source, so it is the same under every version of Python."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import griffe

from surface.record import requirements

# Users get these from the library, so their constructors are not API.
_NOT_CONSTRUCTED = {"Batch", "BatchGroup", "Model", "StoreFetch", "StoreRequest"}
_HIDDEN_METHODS = {"__post_init__", "__repr__", "__slots__"}
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


class _Call(NamedTuple):
    """What a signature lets a caller do."""

    positional: list[str]
    keywords: set[str]
    defaults: dict[str, str]
    required: set[str]
    stars: set[str]


def keeps(old: str, new: str) -> bool:
    """Whether every call of the old signature binds in the same way to the new one."""
    (old_kind, _, old_text), (new_kind, _, new_text) = old.partition("("), new.partition("(")
    if old_kind != new_kind or not old_text or not new_text:
        return False
    before, after = _call_of(old_text), _call_of(new_text)
    return (
        after.positional[: len(before.positional)] == before.positional
        and ("*" not in before.stars or after.positional == before.positional)
        and before.keywords <= after.keywords
        and before.defaults.items() <= after.defaults.items()
        and after.required <= before.required
        and before.stars <= after.stars
    )


def _call_of(text: str) -> _Call:
    function = ast.parse(f"def f({text}: ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    arguments = function.args
    positional = [a.arg for a in arguments.posonlyargs + arguments.args]
    named = [a.arg for a in arguments.kwonlyargs]
    values = [
        *zip(reversed(positional), reversed(arguments.defaults), strict=False),
        *zip(named, arguments.kw_defaults, strict=True),
    ]
    defaults = {name: ast.dump(value) for name, value in values if value}
    return _Call(
        positional,
        {*positional[len(arguments.posonlyargs) :], *named},
        defaults,
        {*positional, *named} - defaults.keys(),
        {star for star, given in (("*", arguments.vararg), ("**", arguments.kwarg)) if given},
    )


def read(folder: Path) -> Iterator[str]:
    package = griffe.load(folder.name, search_paths=[folder.parent], allow_inspection=False)
    assert isinstance(package, griffe.Module)
    yield from _module(package)


def _module(module: griffe.Module) -> Iterator[str]:
    yield f"{module.path}: module"
    for name, member in module.members.items():
        if name.startswith("_") and name != "__version__":
            continue
        if isinstance(member, griffe.Module):
            yield from _module(member)
        elif name == "__version__" or (
            not member.is_alias if module.exports is None else name in module.exports
        ):
            yield from _object(f"{module.path}.{name}", _resolved(member))


def _resolved(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def _object(path: str, value: griffe.Object) -> Iterator[str]:
    if isinstance(value, griffe.Class):
        yield from _class(path, value)
    elif isinstance(value, griffe.Function):
        yield f"{path}: {_signature(value)}"
    else:
        yield f"{path}: attribute"


def _class(path: str, cls: griffe.Class) -> Iterator[str]:
    lineage = [cls, *cls.mro()]
    bases = {_last_name(base) for owner in lineage for base in owner.bases}
    own_bases = {owner.name for owner in lineage}
    yield f"{path}: class"
    for base in bases:
        if base not in own_bases or _is_exported(cls, base):
            yield f"{path}: derived from {base}"
    members = {
        name: _resolved(member)
        for name, member in cls.all_members.items()
        if (not name.startswith("_") or name.endswith("__")) and name not in _HIDDEN_METHODS
    }
    if cls.name in _NOT_CONSTRUCTED:
        members.pop("__init__", None)
    elif "NamedTuple" in bases:
        fields = [m for m in _attributes(cls) if "property" not in m.labels]
        yield f"{path}.__init__: ({', '.join(_parameter(f.name, f.value) for f in fields)})"
        yield f"{path}: tuple of {len(fields)}"  # Callers unpack it, so it cannot grow.
    elif "__init__" not in members and bases <= {"ABC", *own_bases}:
        yield f"{path}.__init__: ()"
    if "ABC" in bases:
        yield requirements(path, (n for n, m in members.items() if "abstractmethod" in m.labels))
    for name, member in members.items():
        if bases & {"Enum", "IntEnum"} and isinstance(member, griffe.Attribute):
            yield f"{path}.{name}: {member.value}"
        else:
            yield from _object(f"{path}.{name}", member)


def _last_name(expression: str | griffe.Expr) -> str:
    return str(expression).rpartition(".")[2]


def _is_exported(cls: griffe.Class, name: str) -> bool:
    modules = [cls.package, *cls.package.modules.values()]
    return any(name in (m.exports or ()) for m in modules if not m.is_alias)


def _attributes(cls: griffe.Class) -> list[griffe.Attribute]:
    members = map(_resolved, cls.all_members.values())
    return [member for member in members if isinstance(member, griffe.Attribute)]


def _parameter(name: str, default: str | griffe.Expr | None) -> str:
    return name if default is None else f"{name}={default}"


def _signature(function: griffe.Function) -> str:
    parameters = list(function.parameters)
    if function.parent and function.parent.is_class and "staticmethod" not in function.labels:
        del parameters[0]
    by_kind: dict[griffe.ParameterKind | None, list[str]] = {k: [] for k in griffe.ParameterKind}
    for parameter in parameters:
        if options := _unpacked(parameter):
            by_kind[griffe.ParameterKind.keyword_only] += (f"{name}=..." for name in options)
        elif parameter.kind in _STARS:
            by_kind[parameter.kind].append(_STARS[parameter.kind] + parameter.name)
        else:
            by_kind[parameter.kind].append(_parameter(parameter.name, parameter.default))
    only, either, rest, named, other = by_kind.values()
    words = [*only, *["/"] * bool(only), *either, *(rest or ["*"] * bool(named)), *named, *other]
    on_class = bool(function.labels & {"classmethod", "staticmethod"})
    return f"{'static ' * on_class}({', '.join(words)})"


def _unpacked(parameter: griffe.Parameter) -> list[str]:
    """The keywords of `**options: Unpack[SomeTypedDict]`."""
    annotation = parameter.annotation
    if not isinstance(annotation, griffe.ExprSubscript) or _last_name(annotation.left) != "Unpack":
        return []
    assert parameter.function is not None
    assert isinstance(annotation.slice, griffe.Expr)
    options = _resolved(parameter.function.modules_collection[annotation.slice.canonical_path])
    assert isinstance(options, griffe.Class)
    return sorted(attribute.name for attribute in _attributes(options))
