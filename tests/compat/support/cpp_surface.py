"""Reads the public C++ declarations from Clang's syntax tree."""

import bisect
import json
import re
from pathlib import Path

from tree import output_of

FUNCTIONS = {
    "FunctionDecl",
    "CXXMethodDecl",
    "CXXConstructorDecl",
    "CXXDestructorDecl",
    "CXXConversionDecl",
}
RECORDS = {"CXXRecordDecl", "ClassTemplateSpecializationDecl"}
TEMPLATES = {"FunctionTemplateDecl", "ClassTemplateDecl"}


def read(includes, symbols, scratch):
    """Yields the facts of the headers under `includes`. `symbols` are the library's exports."""
    clang = ["clang++-19", "-std=c++20", *(f"-I{include}" for include in includes)]
    headers = sorted(h.relative_to(i) for i in includes for h in i.glob("lightship/**/*.h"))
    # Once they are preprocessed into one file, every offset in the tree points into the same text.
    unit = scratch / "headers.ii"
    directives = "".join(f"#include <{header}>\n" for header in headers)
    unit.write_text(output_of(*clang, "-E", "-xc++", "-", input=directives))
    dump = ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=lightship"]
    trees = output_of(*clang, "-w", "-fsyntax-only", *dump, unit)
    reader = _Reader(unit.read_bytes(), symbols)
    for tree in re.split(r"^(?=\{$)", trees, flags=re.M)[1:]:
        namespace = json.loads(tree)
        if namespace["kind"] == "NamespaceDecl":
            yield from reader.members(namespace, "lightship")

    for header in headers:
        rule = output_of(*clang, "-MM", "-xc++", "-", input=f"#include <{header}>\n")
        reached = {Path(word).name for word in rule.split()}
        for name, file in reader.files.items():
            if file in reached:
                yield f"<{header}>: declares {name}"


def _children(node, kind):
    return [child for child in node.get("inner", []) if child.get("kind") == kind]


def _is_declaration(node):
    return node.get("kind", "").endswith("Decl")


class _Reader:
    def __init__(self, text, symbols):
        self._text = text
        self._symbols = symbols
        self._markers = list(re.finditer(rb'^# \d+ "(.*)"', text, re.M))
        # The header that declares each name in the namespace itself.
        self.files = {}

    def members(self, parent, scope):
        """The facts of a namespace's or a class's public members."""
        public = parent.get("tagUsed") != "class"
        fields = 0
        for node in parent.get("inner", []):
            if node["kind"] == "AccessSpecDecl":
                public = node["access"] == "public"
            elif node["kind"] == "FriendDecl":
                for friend in _children(node, "FunctionDecl"):
                    yield from self._function(friend, f"{scope}::{friend['name']}")
            # Nested namespaces are private.
            elif node["kind"] == "NamespaceDecl" or node.get("isImplicit"):
                continue
            elif public and _is_declaration(node) and "name" in node:
                name = f"{scope}::{node['name']}"
                facts = list(self._declaration(node, name))
                yield from facts
                if facts and scope == "lightship":
                    self.files.setdefault(name, self._file_of(node))
                if node["kind"] == "FieldDecl":
                    fields += 1
                    yield f"{name}: is field {fields}"

    def _declaration(self, node, name):
        kind = node["kind"]
        if kind in FUNCTIONS:
            yield from self._function(node, name)
        elif kind in RECORDS:
            yield from self._record(node, name)
        elif kind in TEMPLATES:
            # The first such child is the template as written, and the rest are its instances.
            inner = next(n for n in node["inner"] if n["kind"] in FUNCTIONS | RECORDS)
            head = self._between(
                node["range"]["begin"]["offset"], inner["range"]["begin"]["offset"]
            )
            for fact in self._declaration(inner, name):
                yield f"{fact}, under {head}"
        elif kind == "EnumDecl":
            yield f"{name}: is an enum of {node.get('fixedUnderlyingType', {}).get('qualType')}"
            value = -1
            for constant in _children(node, "EnumConstantDecl"):
                value = _given_value(constant, otherwise=value + 1)
                yield f"{name}::{constant['name']}: is {value}"
        elif kind in ("FieldDecl", "VarDecl"):
            yield f"{name}: has type {node['type']['qualType']}"
            if default := self._initializer(node):
                yield f"{name}: starts as {default}"
        elif kind in ("TypeAliasDecl", "TypedefDecl"):
            yield f"{name}: stands for {node['type']['qualType']}"
        else:
            yield f"{name}: is {self._source(node)}"

    def _record(self, node, name):
        if not node.get("completeDefinition"):
            return
        if arguments := _children(node, "TemplateArgument"):
            if not self._source(node).startswith("template <>"):
                return  # The compiler made this instance.
            name += f"<{', '.join(argument['type']['qualType'] for argument in arguments)}>"
        yield f"{name}: is a class"
        if node["definitionData"].get("isAggregate"):
            yield f"{name}: is an aggregate"
        for base in node.get("bases", []):
            if base["access"] == "public":
                yield f"{name}: derives from {base['type']['qualType']}"
        yield from self.members(node, name)

    def _function(self, node, name):
        if node.get("explicitlyDeleted"):
            return
        parameters = _children(node, "ParmVarDecl")
        types = f"({', '.join(parameter['type']['qualType'] for parameter in parameters)})"
        result, _, qualifiers = node["type"]["qualType"].rpartition(types)
        name += types
        yield f"{name}: returns {result.strip()}"
        words = self._between(node["range"]["begin"]["offset"], node["loc"]["offset"]).split()
        for word in {"static", "virtual", "constexpr"}.intersection(words):
            yield f"{name}: is {word}"
        for word in qualifiers.split():
            yield f"{name}: is {word}"
        if node["kind"] == "CXXConstructorDecl" and "explicit" not in words:
            yield f"{name}: is implicit"
        for number, parameter in enumerate(parameters, 1):
            if default := self._initializer(parameter):
                yield f"{name}: parameter {number} defaults to {default}"
        if node.get("mangledName") in self._symbols:
            yield f"{name}: is exported by liblightship"

    def _initializer(self, node):
        """What follows the name of a field, a variable or a parameter."""
        if "init" not in node and not node.get("hasInClassInitializer"):
            return None
        return self._between(_end(node["loc"]), _end(node["range"]["end"])).lstrip("= ")

    def _source(self, node):
        return self._between(node["range"]["begin"]["offset"], _end(node["range"]["end"]))

    def _between(self, start, end):
        return " ".join(re.sub(r"(?m)^# .*", "", self._text[start:end].decode()).split())

    def _file_of(self, node):
        before = bisect.bisect(self._markers, node["loc"]["offset"], key=re.Match.start)
        return Path(self._markers[before - 1][1].decode()).name


def _end(location):
    return location["offset"] + location["tokLen"]


def _given_value(node, otherwise):
    """The value of an enumerator's initializer, which Clang has worked out."""
    while "value" not in node:
        expressions = [child for child in node.get("inner", []) if "valueCategory" in child]
        if not expressions:
            return otherwise
        node = expressions[0]
    return int(node["value"])
