"""Outline a file with tree-sitter, which the "edit" extra installs.

The grammars use similar node names, so one traversal works for all of them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from prompt_lookup.editing.outline import Definition, Name, Outline, without

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

# For each language: its wheel, and the function there that gives the grammar.
WHEELS = {
    name: (f"tree_sitter_{name}", "language")
    for name in ("javascript", "go", "rust", "c", "cpp", "java", "swift")
} | {name: ("tree_sitter_typescript", f"language_{name}") for name in ("typescript", "tsx")}

_FUNCTION = re.compile(
    r"(generator_)?(function|method|constructor|init|deinit|protocol_function)"
    r"_(declaration|definition|item|signature|signature_item|elem)"
)
_CONTAINER = re.compile(
    r"(abstract_)?(class|interface|enum|struct|union|record|protocol|trait|impl|mod|namespace)"
    r"_(declaration|definition|item|specifier)|internal_module|type_spec"
)
_VALUE = re.compile(  # these count only outside a function
    r"(variable|init)_declarator|(const|var)_spec|(const|static|type)_item|property_declaration"
    r"|(type|macro|field|public_field)_definition|type_?alias(_declaration)?|preproc(_function)?_def"
)
_FUNCTION_VALUES = ("arrow_function", "function_expression", "generator_function")
_WRAPPER = re.compile(  # such a node belongs to the lines of the definition inside it
    r"export_statement|(template|lexical|variable|field|type|const|var|ambient)_declaration"
    r"|declaration|expression_statement"
)
_DECLARING = re.compile(
    r"parameter|declar|_item$|_spec|pattern|definition|_def$|import|range_clause"
)
_DECLARING_FIELDS = ("name", "declarator", "pattern", "bound_identifier", "parameter", "alias")
_MEMBERS = ("property_identifier", "field_identifier")
_NEED_ASYNC = ("javascript", "typescript", "tsx")  # their grammars allow `await` anywhere
_DEEPEST = 300  # levels; no definition is deeper, and Python's stack is small


def is_installed(language: str) -> bool:
    return language in WHEELS and all(map(find_spec, ("tree_sitter", WHEELS[language][0])))


@cache
def _parser(language: str) -> Parser:
    from tree_sitter import Language, Parser

    wheel, function = WHEELS[language]
    return Parser(Language(getattr(import_module(wheel), function)()))


def outline(language: str, lines: Sequence[str]) -> Outline:
    root = _parser(language).parse(("\n".join(lines) + "\n").encode()).root_node
    found = Outline(list(lines), definitions=list(_definitions(root, False, 0)))
    found.unparsed = unparsed = set[int]()
    waiting: list[tuple[Node, str | None, str]] = [(root, None, "")]
    while waiting:
        node, field, around = waiting.pop()
        kind = node.type
        line = node.start_point[0]
        if node.is_error or node.is_missing:
            what = f"a missing {kind}" if node.is_missing else "an error"
            found.errors.append(f"{what} at line {line + 1}")
            unparsed.update(range(line, node.end_point[0] + 1))
        if kind == "await_expression" and language in _NEED_ASYNC and _lacks_async(node):
            found.errors.append(f"await outside an async function at line {line + 1}")
        if kind.endswith("comment"):
            without(found.code, node.start_point, node.end_point)
            continue
        if "string" in kind and node.is_named:
            found.in_strings.update(range(line + 1, node.end_point[0] + 1))
        if "identifier" in kind and not node.child_count:
            is_bare = field is None and re.search("parameters|pattern|import_clause", around)
            declares = bool(is_bare or (field in _DECLARING_FIELDS and _DECLARING.search(around)))
            declares |= field == "left" and around in ("for_in_statement", "short_var")
            is_member = kind in _MEMBERS or field in ("field", "suffix")
            found.names.append(Name(_text(node), line, declares, is_member))
        # In Go's `a, b := ...`, the names are in a list on the left.
        is_short = field == "left" and around in ("short_var_declaration", "range_clause")
        for i, child in reversed(list(enumerate(node.children))):
            if child.is_named or child.has_error:  # punctuation matters only where it is missing
                own = ("left", "short_var") if is_short else (node.field_name_for_child(i), kind)
                waiting.append((child, *own))
    found.errors = found.errors or ["an error"] * root.has_error
    return found


def _lacks_async(node: Node) -> bool:
    """Return True if the nearest enclosing function is not async."""
    while node.parent:
        node = node.parent
        if node.type in _FUNCTION_VALUES or _FUNCTION.fullmatch(node.type):
            return all(child.type != "async" for child in node.children)
    return False


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _definitions(scope: Node, is_local: bool, depth: int) -> Iterator[Definition]:
    for node in scope.named_children if depth < _DEEPEST else ():
        if not node.child_count:
            continue
        kind = node.type
        body = node.child_by_field_name("body")
        value = node.child_by_field_name("value") or node.child_by_field_name("right")
        is_function = bool(_FUNCTION.fullmatch(kind))
        if value is not None and value.type in _FUNCTION_VALUES:  # as in `const f = () => {}`
            is_function = True
            body = value.child_by_field_name("body")
        is_container = _CONTAINER.fullmatch(kind) and (body or not kind.endswith("specifier"))
        is_value = _VALUE.fullmatch(kind) and not is_local
        name = _name_of(node) if is_function or is_container or is_value else None
        is_inside = is_local or is_function or kind in _FUNCTION_VALUES
        inner = _definitions(node, is_inside, depth + 1)
        if name and name not in ("if", "for", "while", "switch"):  # a macro can mislead the parser
            statements = body.named_children if body and is_function else ()
            has_code = any(not each.type.endswith("comment") for each in statements)
            has_code |= bool(is_function and body and not body.child_count)
            yield Definition(name, _lines_of(node), list(inner), has_code)
        else:
            yield from inner


def _name_of(node: Node) -> str | None:
    """Return a definition's name.

    A method that is defined outside its type gets the type as a prefix.
    """
    field = node.child_by_field_name
    if node.type in ("init_declaration", "deinit_declaration"):
        return node.type.partition("_")[0]
    named = next(filter(None, map(field, ("name", "declarator", "property", "key", "left"))), None)
    named = field("type") if node.type == "impl_item" else named
    while named is not None and named.type.endswith("_declarator"):  # C's pointers and brackets
        named = named.child_by_field_name("declarator") or next(iter(named.named_children), None)
    if named is None:
        return None
    name = re.sub(r"<[^()]*>|\s|\.prototype", "", _text(named)).replace("::", ".")
    if (receiver := field("receiver")) and (types := re.findall(r"(\w+)[\[)]", _text(receiver))):
        return f"{types[0]}.{name}"
    return name


def _lines_of(node: Node) -> range:
    while node.parent and _WRAPPER.fullmatch(node.parent.type):
        if sum(child.type == node.type for child in node.parent.named_children) > 1:
            break
        if node.parent.type in ("const_declaration", "type_declaration"):
            break
        node = node.parent
    last, column = node.end_point
    while (before := node.prev_named_sibling) and before.type in ("attribute_item", "decorator"):
        node = before
    return range(node.start_point[0], last + bool(column))
