"""Write `api.md` from the library's signatures and docstrings. `make docs` runs this."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")

SECTIONS = {
    "Tasks": {"jaxshield": "audit shield guard evaluate"},
    "Policies, findings and settings": {
        "jaxshield": "*",
        "jaxshield.io.options": "LoadOptions",
        "jaxshield.policy": "Output Decision PolicyWrapper",
    },
    "Environments": {"envs_jax": "*", "envs_jax.base": "Wrapper"},
    **{
        name.capitalize(): {f"jaxshield.{name}": "*"}
        for name in [
            "rollout",
            "triggers",
            "explain",
            "search",
            "training",
            "detection",
            "mitigation",
        ]
    },
    "Attacks": {
        "jaxshield.attacks.zoo": "load Agent train_agent apply_attack save_agent restore_agent",
        "jaxshield.attacks.backdoors": "Backdoor Patch MovingPatch BlendedPatch Features",
        "jaxshield.attacks.ppo": "TrainingConfig PoisoningAttack poison_policy",
        "jaxshield.attacks.distillation": "DistillationAttack",
    },
    "Defences": {"jaxshield.baselines": "*"},
    "Benchmark": {"jaxshield.benchmark": "*"},
    "Devices and stages": {
        "jaxshield.devices": "using map_seeds get_batch_width",
        "jaxshield.stages": "stage run_if while_loop fori_loop map_where",
    },
}
"""The names from each module. A star is every function and class that it exports."""

_INTRODUCTION = """# API reference

`make docs` generates this page from the source. Array types give their shapes as jaxtyping does.
A `Progress` is a function of a stage's name, the units done and their total.
"""
_WIDTH = 96


def _format_signature(node: ast.FunctionDef, name: str) -> str:
    """A function as it is called, with an argument on each line if it is long."""
    arguments = node.args
    positional = [a for a in arguments.posonlyargs + arguments.args if a.arg not in ("self", "cls")]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parts = list(map(_format_argument, positional, defaults, strict=True))
    if arguments.vararg or arguments.kwonlyargs:
        parts.append("*" + (ast.unparse(arguments.vararg) if arguments.vararg else ""))
    parts += map(_format_argument, arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    parts += ["**" + ast.unparse(arguments.kwarg)] if arguments.kwarg else []
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    line = f"{name}({', '.join(parts)}){result}"
    argument_lines = "".join(f"    {part},\n" for part in parts)
    return line if len(line) <= _WIDTH else f"{name}(\n{argument_lines}){result}"


def _format_argument(argument: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def _format_code(text: str) -> str:
    return f"```text\n{text}\n```"


def _format_docstring(node: ast.FunctionDef | ast.ClassDef) -> list[str]:
    """A docstring's paragraphs, with its lists and examples in Markdown."""
    paragraphs = []
    for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        rest = textwrap.dedent(rest)
        if title == "Example:":
            paragraphs.append(_format_code(rest))
        elif title in ("Args:", "Attributes:", "Raises:"):
            verb = "Raises " if title == "Raises:" else ""
            items = re.sub(r"\n +", " ", rest)
            paragraphs.append(re.sub(r"(?m)^([*\w]+):", rf"- {verb}`\1`:", items))
        elif paragraph:
            paragraphs.append(paragraph)
    return paragraphs


def _format_class(cls: type, node: ast.ClassDef) -> list[str]:
    """Its fields, its docstring, and its documented public methods."""
    bases = ", ".join(map(ast.unparse, node.bases))
    fields = [ast.unparse(x) for x in node.body if isinstance(x, ast.AnnAssign | ast.Assign)]
    head = f"class {node.name}({bases})" if bases else f"class {node.name}"
    parts = [
        _format_code("\n    ".join([head, *(_format_field(cls, x) for x in fields)])),
        *_format_docstring(node),
    ]
    for method in node.body:
        public = isinstance(method, ast.FunctionDef) and not re.match("_[^_]", method.name)
        if public and (prose := _format_docstring(method)):
            name = f"{node.name}.{method.name}"
            is_property = "property" in map(ast.unparse, method.decorator_list)
            declaration = f"{name}: {ast.unparse(method.returns)}" if is_property else None
            parts += [_format_code(declaration or _format_signature(method, name)), *prose]
    return parts


def _format_field(cls: type, field: str) -> str:
    """A field with its default, in place of a constant's name or a call to `field`."""
    declared, _, value = field.partition(" = ")
    if value.isidentifier() and value.isupper():
        return f"{declared} = {getattr(cls, declared.partition(':')[0])!r}"
    if not re.match(r"\w+\.field\(", value):
        return field
    keywords = {x.arg: ast.unparse(x.value) for x in ast.parse(value, mode="eval").body.keywords}
    return f"{declared} = {keywords['default']}" if "default" in keywords else declared


def _format_entry(member: Any) -> list[str]:
    node = ast.parse(textwrap.dedent(inspect.getsource(member))).body[0]
    if isinstance(node, ast.ClassDef):
        return _format_class(member, node)
    return [_format_code(_format_signature(node, node.name)), *_format_docstring(node)]


def _list_paths(module: str, names: str) -> list[str]:
    if names != "*":
        return [f"{module}.{name}" for name in names.split()]
    exports = importlib.import_module(module)
    members = {name: inspect.unwrap(getattr(exports, name)) for name in exports.__all__}
    documented = (k for k, x in members.items() if inspect.isclass(x) or inspect.isfunction(x))
    return [f"{module}.{name}" for name in sorted(documented)]


def _format_heading(path: str) -> str:
    """Anchors ignore case, so `Guard` needs a prefix that `guard` lacks."""
    return f"class `{path}`" if inspect.isclass(pkgutil.resolve_name(path)) else f"`{path}`"


def get_anchor(heading: str) -> str:
    """The fragment by which a link reaches a Markdown heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def render_page() -> str:
    """The whole page. A name is described in the first section that lists it."""
    index, entries, seen = [], [], set()
    for title, modules in SECTIONS.items():
        paths = [path for item in modules.items() for path in _list_paths(*item)]
        members = {pkgutil.resolve_name(path): path for path in reversed(paths)}
        paths = [path for member, path in reversed(members.items()) if member not in seen]
        seen.update(members)
        links = (
            f"[`{'.'.join(x.split('.')[-2:])}`](#{get_anchor(_format_heading(x))})" for x in paths
        )
        index.append(f"| [{title}](#{get_anchor(title)}) | {', '.join(links)} |")
        entries.append(f"## {title}")
        for path in paths:
            entries += [f"### {_format_heading(path)}", *_format_entry(pkgutil.resolve_name(path))]
    table = "\n".join(["| Section | Names |", "|---|---|", *index])
    return "\n\n".join([_INTRODUCTION.strip(), table, *entries]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
