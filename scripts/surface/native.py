"""The C and C++ APIs, as libclang reads the headers and `nm` the library."""

import re
import subprocess
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from clang.cindex import (
    AccessSpecifier,
    Cursor,
    CursorKind,
    Diagnostic,
    Index,
    TranslationUnit,
)

from surface.record import requirements

_PRIVATE_NAMESPACES = {"codec", "internal"}
_PUBLIC_MACROS = {"KVCACHE_ASSIGN_OR_RETURN", "KVCACHE_RETURN_IF_ERROR"}
_CLASSES = {CursorKind.STRUCT_DECL, CursorKind.CLASS_DECL, CursorKind.CLASS_TEMPLATE}
_FUNCTIONS = {
    CursorKind.CONSTRUCTOR,
    CursorKind.CONVERSION_FUNCTION,
    CursorKind.CXX_METHOD,
    CursorKind.FUNCTION_DECL,
    CursorKind.FUNCTION_TEMPLATE,
}
# Semicolons part the parameters, because types and defaults have commas of their own.
_SIGNATURE = re.compile(r"(?P<kind>[a-z ]*)\((?P<parameters>.*)\) (?P<result>(const )?-> .*)")


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def exported_symbols(library: Path) -> set[str]:
    listing = output_of("nm", "--dynamic", "--defined-only", "--portability", library)
    return {line.split()[0].partition("@")[0] for line in listing.splitlines()}


def keeps(old: str, new: str) -> bool:
    """A C++ function may gain defaults, and parameters at the end that have them."""
    before, after = _SIGNATURE.fullmatch(old), _SIGNATURE.fullmatch(new)
    if not before or not after or before.group("kind", "result") != after.group("kind", "result"):
        return False
    had, has = ([p for p in match["parameters"].split("; ") if p] for match in (before, after))
    return (
        len(has) >= len(had)
        and all(was in (now, now.partition(" = ")[0]) for was, now in zip(had, has, strict=False))
        and all(" = " in parameter for parameter in has[len(had) :])
    )


def read_c(header: Path, flags: Sequence[str], symbols: Set[str]) -> Iterator[str]:
    yield from (f"{symbol}: exported" for symbol in symbols if symbol.startswith("kvcache_"))
    for cursor in _parse(header, ["-xc", "-std=c11", *flags]):
        name = cursor.spelling
        if cursor.kind == CursorKind.ENUM_DECL:
            for constant in cursor.get_children():
                if constant.spelling.startswith("KVCACHE_"):
                    yield f"{constant.spelling}: {constant.enum_value}"
        elif not name.startswith("kvcache_"):
            continue
        elif cursor.kind == CursorKind.FUNCTION_DECL:
            yield f"{name}: {cursor.type.spelling}"
        elif cursor.kind == CursorKind.TYPEDEF_DECL:
            yield from _c_type(cursor)


def read_cpp(header: Path, flags: Sequence[str], symbols: Set[str]) -> Iterator[str]:
    for cursor in _parse(header, ["-xc++", "-std=c++20", *flags]):
        if cursor.kind == CursorKind.NAMESPACE and cursor.spelling == "kvcache":
            yield from _cpp_declaration(cursor, "", symbols)
        elif cursor.kind == CursorKind.MACRO_DEFINITION and cursor.spelling in _PUBLIC_MACROS:
            yield f"{cursor.spelling}: macro"


def _parse(header: Path, flags: Sequence[str]) -> list[Cursor]:
    # libclang's wheel has no stddef.h of its own.
    builtins = output_of("cc", "-print-file-name=include").strip()
    unit = Index.create().parse(
        header,
        [*flags, "-isystem", builtins],
        options=TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD,
    )
    if errors := [str(d) for d in unit.diagnostics if d.severity >= Diagnostic.Error]:
        raise SyntaxError("\n".join(errors))
    return list(unit.cursor.get_children())


def _c_type(typedef: Cursor) -> Iterator[str]:
    name, meaning = typedef.spelling, typedef.underlying_typedef_type
    struct = meaning.get_canonical()
    if struct.get_declaration().kind != CursorKind.STRUCT_DECL:
        yield f"{name}: {meaning.spelling}"
        return
    fields = list(struct.get_fields())
    if not fields:
        yield f"{name}: handle"
        return
    # Only a struct that states its size can grow: the others are elements of arrays.
    grows = fields[0].spelling == "size"
    yield f"{name}: struct " + ("that can grow" if grows else f"of {struct.get_size()} bytes")
    starts = [field.get_field_offsetof() // 8 for field in fields]
    for field, start, following in zip(
        fields, starts, [*starts[1:], struct.get_size()], strict=True
    ):
        yield f"{name}.{field.spelling}: {field.type.spelling} at {start}"
        # Old programs leave padding unset, so no later field may lie in it.
        if (end := start + field.type.get_size()) < following:
            yield f"{name}: padding from {end} to {following}"


def _cpp_declaration(cursor: Cursor, scope: str, symbols: Set[str]) -> Iterator[str]:
    name, kind = scope + cursor.spelling, cursor.kind
    if cursor.access_specifier == AccessSpecifier.PRIVATE and kind != CursorKind.FRIEND_DECL:
        return
    if kind == CursorKind.NAMESPACE and cursor.spelling not in _PRIVATE_NAMESPACES:
        for child in cursor.get_children():
            yield from _cpp_declaration(child, f"{name}::", symbols)
    elif kind == CursorKind.FRIEND_DECL:
        for friend in cursor.get_children():
            if friend.spelling.startswith("operator"):
                yield f"{scope}{friend.spelling}: friend {_cpp_signature(friend)}"
    elif kind in _CLASSES and cursor.is_definition() and cursor.get_num_template_arguments() <= 0:
        yield from _cpp_class(cursor, name, symbols)
    elif kind == CursorKind.ENUM_DECL:
        for constant in cursor.get_children():
            if constant.kind == CursorKind.ENUM_CONSTANT_DECL:
                yield f"{name}::{constant.spelling}: {constant.enum_value}"
        yield f"{name}: enum of {cursor.enum_type.spelling}"
    elif kind in (CursorKind.TYPE_ALIAS_DECL, CursorKind.TYPEDEF_DECL):
        yield f"{name}: alias of {cursor.underlying_typedef_type.spelling}"
    elif kind == CursorKind.VAR_DECL:
        yield f"{name}: constant"  # With no value: a limit may rise, and a list grow.
    elif kind in _FUNCTIONS and _can_be_called(cursor, symbols):
        yield f"{name}: {_cpp_signature(cursor)}"


def _cpp_class(cursor: Cursor, name: str, symbols: Set[str]) -> Iterator[str]:
    members = list(cursor.get_children())
    yield f"{name}: type"
    if any(member.is_virtual_method() for member in members):
        yield requirements(name, (m.spelling for m in members if m.is_pure_virtual_method()))
    public = [member for member in members if member.access_specifier == AccessSpecifier.PUBLIC]
    # Initializers, designated ones too, depend on the order of fields.
    for index, field in enumerate(m for m in public if m.kind == CursorKind.FIELD_DECL):
        default = _default_of(field).removesuffix(" = {}")
        yield f"{name}::{field.spelling}: field {index}, {field.type.spelling}{default}"
    for member in members:
        if member in public and member.kind == CursorKind.CXX_BASE_SPECIFIER:
            yield f"{name}: derived from {member.type.spelling}"
        yield from _cpp_declaration(member, f"{name}::", symbols)


def _can_be_called(function: Cursor, symbols: Set[str]) -> bool:
    return not function.is_deleted_method() and (
        function.is_pure_virtual_method()
        or function.is_default_method()
        or function.get_definition() is not None
        or function.mangled_name in symbols
    )


def _cpp_signature(function: Cursor) -> str:
    parameters = (
        child.type.spelling + _default_of(child)
        for child in function.get_children()
        if child.kind == CursorKind.PARM_DECL
    )
    kind = "static " * function.is_static_method() + "virtual " * function.is_virtual_method()
    const = "const " * function.is_const_method()
    return f"{kind}({'; '.join(parameters)}) {const}-> {function.result_type.spelling}"


def _default_of(declaration: Cursor) -> str:
    """The text of a parameter's or a field's initializer, after " = ", if it has one."""
    tokens = [
        token.spelling
        for token in declaration.get_tokens()
        if token.location.offset >= declaration.location.offset
    ]
    for index, token in enumerate(tokens):
        if token in ("=", "{"):
            return " = " + "".join(tokens[index + (token == "=") :])
    return ""
