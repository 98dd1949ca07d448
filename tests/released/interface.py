"""The public functions, methods and flags of the installed lenstap, as plain values."""

import inspect
from importlib import import_module

import click

import lenstap as lt
from lenstap.cli.main import main

MODULES = (
    "callbacks.trainer",
    "callbacks.lightning",
    "probes.formulas",
    "probes.separations",
    "probes.significance",
)
# What subclasses inside lenstap override, and no user calls.
_INTERNAL = {"add", "add_totals", "clear", "directions", "extras", "new_part", "new_tables"}


def parameters(function):
    """[name, kind, default] for each, with "required" where there is no default."""
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def resolve(name):
    module, _, attributes = name.partition(":")
    found = import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def signatures():
    names = [f"lenstap:{name}" for name in lt.__all__]
    for module in (import_module(f"lenstap.{name}") for name in MODULES):
        own = (n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__)
        names += [f"{module.__name__}:{name}" for name in own if name[0] != "_"]
    found = {}
    for name in names:
        value = resolve(name)
        if inspect.isclass(value) and issubclass(value, Exception):
            continue
        found[name] = parameters(value)
        for method, function in inspect.getmembers(value) if inspect.isclass(value) else ():
            is_ours = inspect.isroutine(function) and "lenstap" in str(inspect.getmodule(function))
            if is_ours and method[0] != "_" and method not in _INTERNAL:
                found[f"{name}.{method}"] = parameters(function)
    return found


def flags(command=main, path="lenstap"):
    """For each command and flag: whether it is required, is a switch, and its choices."""
    found = {
        f"{path} {flag}": [p.required, getattr(p, "is_flag", False), _choices(p)]
        for p in command.params
        for flag in (*p.opts, *p.secondary_opts)
    }
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found |= flags(command.get_command(context, name), f"{path} {name}")
    return found


def _choices(parameter):
    return list(map(str, getattr(parameter.type, "choices", ())))
