"""Writes `reference.md` from the magics, the commands and the docstrings, and `hooks.md`. Run `make reference`."""

import argparse
import inspect
import re
from pathlib import Path

import griffe

import tpunb
from tpunb.cli import build_parser
from tpunb.magics.parsing import MAGICS
from tpunb.process import hooks

REPOSITORY = Path(__file__).parents[1]
# It is read, and not imported, so the torch API needs no torch here.
PACKAGE = griffe.load("tpunb", search_paths=[REPOSITORY], docstring_parser="google", allow_inspection=False)

INTRODUCTION = """\
# Reference

Look up here what each magic, command and Python call takes and gives. In a notebook you can ask for the same text:

```python
%tpu_connect --help
tpunb.connect?
```

The [glossary](architecture.md#glossary) explains the terms. `make reference` writes this page from the code.

**Contents:** [Magics](#magics) · [Commands](#commands) · [Python in the notebook](#python-in-the-notebook) ·
[Python on the hosts](#python-on-the-hosts) · [Views](#views) · [Errors](#errors)

## Magics

Flags come first, and can't be abbreviated. In flags, `$name` and `{expr}` stand for the notebook's variables. The rest
of the line is passed on untouched. Square brackets mark what is optional, and a default is given in parentheses. Each
magic makes one Python call, whose keywords have the names of the flags; `--no-guard` is `guard=False` there.
"""
COMMANDS = "## Commands\n\n`tpunb --version` prints the version. An option's default is in parentheses.\n"
NOTEBOOK = "## Python in the notebook\n\nIn the examples, `tpu` is a `Slice` and `run` is a `Run`.\n"
HOSTS = (
    "## Python on the hosts\n\nCall these in a `%%tpu` cell, or in a function that `tpu.call` or `tpu.train` runs.\n"
)
VIEWS = (
    "## Views\n\nA view shows itself when it is a cell's last expression. Its attributes give the same facts as data.\n"
)
HOOKS = """\
# Hooks

Where another library has no public way to do what tpunb needs, tpunb patches it or uses its private names. Each such
hook is checked as it is installed or used. If a new version of the library breaks one, you lose what its row says and
nothing else.

`%tpu_status` lists the hooks that have failed in the workers, in the controller and in your kernel, each with its
cause. `tpunb doctor` needs no connection: it looks up the names of Python, cloudpickle, Ray, Jupyter and the framework.
To get a hook back, upgrade tpunb or use an older version of the library.

`make reference` writes this page from `tpunb/process/hooks.py`.
"""

IN_NOTEBOOK = "connect current detect plan colocated submit runs Slice SliceInfo Ref Run ClusterEnv".split()  # noqa: SIM905
ERRORS = [name for name in tpunb.__all__ if name.endswith("Error")]
ON_HOSTS = [name for name in tpunb.__all__ if name not in IN_NOTEBOOK + ERRORS]
TORCH = ["torch.fsdp", "torch.export", "torch.LightningStrategy", "torch.TrainerCallback"]
# Users implement the methods of the first, and libraries call those of the others.
WITHOUT_METHODS = {"ClusterEnv", "LightningStrategy", "TrainerCallback"}


def one_line(text):
    return " ".join(text.split())


def table(header, rows):
    lines = [header, ["---"] * len(header), *([one_line(cell).replace("|", "\\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def sentence(text):
    return text[0].upper() + text[1:].rstrip(".") + "."


def describe_parser(title, parser):
    usage = one_line(parser.format_usage().removeprefix("usage: ")).replace(" [-h]", "")
    rows = []
    for action in parser._actions:
        if action.dest != "help":
            value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
            name = " ".join(filter(None, [*action.option_strings, value]))
            rows.append([f"`{name}`", action.help.replace("%%", "%")])
    parts = [f"### {title}\n", sentence(one_line(parser.description)) + "\n", f"```text\n{usage}\n```\n"]
    return [*parts, table(["Argument", "Meaning"], rows)] if rows else parts


def describe_magic(magic):
    title = f"`%%{magic.name}` and `%{magic.name}`" if magic.kind == "line_cell" else f"`{magic.parser.prog}`"
    source = inspect.getsource(magic.function)
    calls = [f"Slice.{name}" for name in re.findall(r"(?:current\(\)|\btpu)\.(\w+)\(", source)]
    calls += re.findall(r"tpunb\.(?:connect|detect|plan)(?=\()", source)
    calls += [f"Run.{name}" for name in re.findall(r"catalog\.find\(.*?\)\.(\w+)\(", source)]
    links = " or ".join(f"[`{call}`](#{call.replace('.', '').lower()})" for call in calls)
    return describe_parser(title, magic.parser) + ([f"In Python: {links}.\n"] if links else [])


def parameters_of(item):
    """Those of a function, or of a class's constructor, by the names that a docstring gives them."""
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    return {stars.get(p.kind, "") + p.name: p for p in item.parameters if p.name not in ("self", "cls")}


def default_of(name, parameter):
    """The default as code, with a constant replaced by its value. It is None if there is none."""
    default = None if name.startswith("*") else parameter.default
    if isinstance(default, griffe.Expr) and default.canonical_path.startswith("tpunb."):
        default = PACKAGE[default.canonical_path.removeprefix("tpunb.")].value
    return default and str(default)


def signature_of(item):
    parts = []
    for name, parameter in parameters_of(item).items():
        if parameter.kind is griffe.ParameterKind.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = default_of(name, parameter)
        parts.append(f"{name}={default}" if default else name)
    return f"({', '.join(parts)})"


def sections_of(item):
    """Maps each heading of a docstring to its text. The text before the first heading is under an empty one."""
    summary, *rest = re.split(r"(?m)^(Args|Returns|Raises|Attributes|Example):\n", item.docstring.value)
    return {"": summary, **dict(zip(rest[::2], rest[1::2]))}


def entries_of(section):
    """The `name: text` entries of a section, each of which may go on over further lines."""
    return dict(re.findall(r"(?ms)^    (\S+): (.*?)(?=^    \S|\Z)", section))


def describe_object(title, item, level="###"):
    sections = sections_of(item)
    is_called = item.is_function or "Args" in sections
    parts = [f"{level} `{title}`\n"]
    if is_called:
        parts.append(f"```python\n{title}{signature_of(item)}\n```\n")
    parts.append(sections[""].strip() + "\n")
    if "Args" in sections:
        parameters, rows = parameters_of(item), []
        for name, meaning in entries_of(sections["Args"]).items():
            default = default_of(name, parameters[name])
            rows.append([f"`{name}`", f"`{default}`" if default else "", meaning])
        parts.append(table(["Argument", "Default", "Meaning"], rows))
    attributes = entries_of(sections.get("Attributes", ""))
    if item.is_class and item.name not in WITHOUT_METHODS:
        properties = [member for member in public_members(item) if "property" in member.labels and member.docstring]
        attributes = {member.name: member.docstring.value for member in properties} | attributes
    if attributes:
        parts.append(table(["Attribute", "Meaning"], [[f"`{name}`", text] for name, text in attributes.items()]))
    if "Returns" in sections:
        parts.append(f"**Returns:** {one_line(sections['Returns'])}\n")
    parts += [
        f"**Raises `{name}`:** {one_line(text)}\n" for name, text in entries_of(sections.get("Raises", "")).items()
    ]
    if "Example" in sections:
        example = re.sub(r"(?m)^    ", "", sections["Example"]).strip().replace("\\\\", "\\")
        parts.append(f"```python\n{example}\n```\n")
    return parts


def public_members(item):
    members = item.members.values() if item.is_class else ()
    return [member for member in members if not member.name.startswith("_") and not member.is_alias]


def public_objects(names):
    """Each of these public names with its object, followed by its public methods."""
    for name in names:
        item = PACKAGE[name].final_target
        yield f"tpunb.{name}", item
        if item.name not in WITHOUT_METHODS:
            yield from ((f"{name}.{member.name}", member) for member in public_members(item) if member.is_function)
        if name == "colocated":
            yield "function.specialize", PACKAGE["client.colocated.ColocatedFunction.specialize"]


def view_classes(module):
    for member in module.members.values():
        if member.is_alias:
            continue
        if member.is_module:
            yield from view_classes(member)
        elif member.is_class and member.name.endswith(("View", "Dashboard")) and member.docstring:
            yield from [member] if "Attributes" in sections_of(member) else ()


def describe_view(view):
    methods = [member for member in public_members(view) if member.is_function and member.docstring]
    rows = [[f"`{method.name}{signature_of(method)}`", method.docstring.value] for method in methods]
    return describe_object(view.name, view) + ([table(["Method", "What it does"], rows)] if rows else [])


def reference():
    parts = [INTRODUCTION]
    for magic in sorted(MAGICS, key=lambda magic: magic.name):
        parts += describe_magic(magic)
    parts.append(COMMANDS)
    (commands,) = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for parser in commands.choices.values():
        parts += describe_parser(f"`{parser.prog}`", parser)
    for heading, names in ((NOTEBOOK, IN_NOTEBOOK), (HOSTS, ON_HOSTS + TORCH)):
        parts.append(heading)
        for title, item in public_objects(names):
            parts += describe_object(title, item, "###" if title.startswith("tpunb.") else "####")
    parts.append(VIEWS)
    for view in sorted(view_classes(PACKAGE["views"]), key=lambda view: view.name):
        parts += describe_view(view)
    parts.append("## Errors\n")
    for title, item in public_objects(ERRORS):
        parts += describe_object(title, item)
    return "\n".join(parts)


def hooks_page():
    rows = [
        [
            hook.library,
            hook.name[0].upper() + hook.name[1:] if hook.name.startswith("the ") else hook.name,
            ("**The guard needs it.** " if hook.guard_needs else "") + hook.loss,
            ", ".join(f"`{name.partition(':')[2]}`" for name in hook.names),
        ]
        for hook in sorted(hooks.ALL, key=lambda hook: hook.library.lower())
    ]
    return HOOKS + "\n" + table(["Library", "Hook", "Without it", "Names that it looks up"], rows)


if __name__ == "__main__":
    (REPOSITORY / "docs" / "reference.md").write_text(reference(), encoding="utf-8")
    (REPOSITORY / "docs" / "hooks.md").write_text(hooks_page(), encoding="utf-8")
