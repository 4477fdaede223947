"""Records the public interface, a line for each fact, and checks such a line against today's code.

At a release: `python tests/support/interface.py > tests/stored/VERSION-interface.txt`.
Never edit a record.
"""

import argparse
import ast
import builtins
import contextlib
import inspect
import pkgutil
import re
from inspect import Parameter
from unittest import mock

import paddle_moe
from paddle_moe import cli

COMMAND = "paddle-moe"
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def is_ours(value):
    return getattr(value, "__module__", "").startswith("paddle_moe")


def is_public(path):
    return not any(part.startswith("_") for part in path.split("."))


def arguments_of(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<class '(\w+)'>", r"\1", str(inspect.Signature(bare)))


def record_modules():
    below = [each.name for each in pkgutil.walk_packages(paddle_moe.__path__, "paddle_moe.")]
    first_paths = {}
    for path in filter(is_public, ["paddle_moe", *below]):
        module = pkgutil.resolve_name(path)
        names = getattr(module, "__all__", None)
        if names:
            yield f"{path} exports {' '.join(names)}"
        for name in names or [n for n, v in vars(module).items() if is_public(n) and is_ours(v)]:
            value, full = getattr(module, name), f"{path}.{name}"
            if inspect.ismodule(value):
                continue
            if first_paths.setdefault(value, full) != full:
                yield f"{full} is {first_paths[value]}"
            elif inspect.isclass(value):
                yield from record_class(full, value)
            else:
                yield f"{full} takes {arguments_of(value)}"


def record_class(path, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1]]
    if bases := [name for name in bases if name in (*paddle_moe.__all__, "Layer", *dir(builtins))]:
        yield f"{path} extends {' '.join(bases)}"
    if inspect.isfunction(cls.__init__):
        yield f"{path} takes {arguments_of(cls)}"
    own = {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}
    for name in sorted(filter(is_public, own)):
        member = getattr(cls, name)
        yield f"{path}.{name} " + (
            f"takes {arguments_of(member)}" if callable(member) else "exists"
        )


def commands():
    """The arguments of `paddle-moe` and of each of its commands, by their spellings."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with contextlib.suppress(SystemExit):
            cli.main([])
    top = parse.call_args.args[0]
    (below,) = (each.choices for each in top._actions if each.nargs == argparse.PARSER)
    parsers = {COMMAND: top} | {f"{COMMAND}:{name}": each for name, each in below.items()}
    return {
        command: {
            name: properties_of(action)
            for action in parser._actions
            for name in action.option_strings or [action.dest]
            if action.dest != "help"
        }
        for command, parser in parsers.items()
    }


def properties_of(action):
    found = {
        "action": type(action).__name__.strip("_").removesuffix("Action"),
        "nargs": action.nargs,
        "type": getattr(action.type, "__name__", None),
        "default": action.default,
        "choices": action.choices and list(action.choices),
        "required": (action.required and action.nargs != "*") or None,
    }
    return {key: value for key, value in found.items() if value is not None}


def record_commands():
    for command, arguments in commands().items():
        required = [name for name, found in arguments.items() if found.get("required")]
        yield f"{command} requires {required}"
        for name, found in arguments.items():
            yield f"{command} accepts {name} {found}"


def check(line):
    """Raises if a program that relies on this line of a record would break."""
    subject, verb, *rest = line.split(" ", 2)
    found = commands()[subject] if subject.startswith(COMMAND) else pkgutil.resolve_name(subject)
    CHECKS[verb](found, *rest)


def check_exports(module, names):
    lost = set(names.split()) - set(module.__all__)
    assert not lost, f"__all__ has lost {lost}"


def check_alias(value, other):
    assert value is pkgutil.resolve_name(other), "they are no longer the same object"


def check_bases(cls, names):
    lost = set(names.split()) - {base.__name__ for base in cls.__mro__}
    assert not lost, f"it no longer extends {lost}"


def check_arguments(function, recorded):
    before = inspect.signature(eval(f"lambda {recorded[1:-1]}: None")).parameters
    now = dict(inspect.signature(function).parameters)
    order = [name for name, new in now.items() if new.kind in POSITIONAL]
    for place, (name, old) in enumerate(before.items()):
        assert name in now, f"{name} is gone"
        new = now.pop(name)
        wider = old.kind not in VARIADIC and new.kind == Parameter.POSITIONAL_OR_KEYWORD
        assert new.kind == old.kind or wider, f"{name} is now {new.kind.description}"
        assert old.kind not in POSITIONAL or order.index(name) == place, f"{name} has moved"
        if old.default is not old.empty:
            assert repr(new.default) == repr(old.default), f"the default of {name} has changed"
    for name, new in now.items():
        assert new.default is not new.empty or new.kind in VARIADIC, f"{name} is new and required"


def check_required(arguments, recorded):
    for name, found in arguments.items():
        assert not found.get("required") or name in ast.literal_eval(recorded), (
            f"{name} is required"
        )


def check_flag(arguments, recorded):
    name, properties = recorded.split(" ", 1)
    assert name in arguments, f"{name} is gone"
    old, new = ast.literal_eval(properties), dict(arguments[name])
    if "choices" in old:
        choices = old.pop("choices")
        lost = set(choices) - set(new.pop("choices", choices))
        assert not lost, f"{name} no longer takes {lost}"
    assert new == old, f"{name} is now {new}"


CHECKS = {
    "exists": lambda _: None,  # Finding it was the check.
    "exports": check_exports,
    "is": check_alias,
    "extends": check_bases,
    "takes": check_arguments,
    "requires": check_required,
    "accepts": check_flag,
}

if __name__ == "__main__":
    print(*record_modules(), *record_commands(), sep="\n")
