"""The public interface as JSON, and the ways in which a later one breaks it."""

import inspect
from importlib import import_module
from importlib.metadata import entry_points

import typer

_APEX = ["", ".amp", ".fp16_utils", ".normalization", ".optimizers", ".parallel"]
HOSTS = ["lightning", "mmcv", "mmengine", "modelscope", "transformers"]
MODULES = [
    "surestep",
    "surestep.groups",
    *(f"surestep.integrations.apex{part}" for part in _APEX),
    *(f"surestep.integrations.{name}" for name in ["fairseq", *HOSTS]),
]

_RECEIVED = {"Report", "Outcome", "Finding"}  # users do not build these
_SPECIAL = {"__bool__", "__call__", "__enter__", "__exit__"}
_VARIADIC = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "surestep"


def _parameters(function):
    """Each as "KIND name=default". A caller cannot tell the name of `*args` or `**kwargs`."""
    return [
        _VARIADIC.get(p.kind.name)
        or f"{p.kind.name} {p.name}{'' if p.default is p.empty else f'={p.default!r}'}"
        for p in inspect.signature(function).parameters.values()
    ]


def _member(kind, name):
    value = inspect.getattr_static(kind, name, None)
    if isinstance(value, property):
        return {"kind": "attribute", **({"settable": True} if value.fset else {})}
    if isinstance(value, classmethod | staticmethod):
        return {"kind": "function", "parameters": _parameters(getattr(kind, name))}
    if inspect.isfunction(value):
        return {"kind": "method", "parameters": _parameters(value)[1:]}
    return {"kind": "attribute"}


def _class(kind, inherited):
    """Without `inherited`, what torch or a host defines is left out: it changes with their versions."""
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    owners = kind.__mro__ if inherited else ours
    names = {name for base in owners for name in (*vars(base), *inspect.get_annotations(base))}
    names = {name for name in names if not name.startswith("_") or name in _SPECIAL}
    public = {*import_module("surestep").__all__}
    bases = {b for base in ours for b in base.__bases__ if not _is_ours(b) or b.__name__ in public}
    found = {
        "kind": "class",
        "bases": sorted(base.__name__ for base in (kind.__mro__ if inherited else bases - {object})),
        "members": {name: _member(kind, name) for name in sorted(names)},
    }
    if any("__init__" in vars(base) for base in ours) and kind.__name__ not in _RECEIVED:
        found["parameters"] = _parameters(kind.__init__)[1:]
    return found


def _value(value, inherited):
    if inspect.ismodule(value):
        return {"kind": "module"}
    if inspect.isclass(value):
        return _class(value, inherited)
    if callable(value):
        return {"kind": "function", "parameters": _parameters(value)}
    names = [name for name in dir(value) if not name.startswith("_")]
    return {"kind": "object", "members": {name: {"kind": "attribute"} for name in names}}


def exports(name, inherited=False):
    module = import_module(name)
    return {key: _value(getattr(module, key), inherited) for key in sorted(module.__all__)}


def commands():
    (script,) = entry_points(group="console_scripts", name="surestep")
    return {name: _command(each) for name, each in typer.main.get_command(script.load()).commands.items()}


def _command(command):
    found = {"arguments": [], "flags": {}}
    for param in command.params:
        traits = {"required": param.required, "default": None if param.required else repr(param.default)}
        if param.param_type_name == "argument":
            found["arguments"].append(traits)
            continue
        traits |= {"takes a value": not param.is_flag, "repeats": param.multiple}
        found["flags"] |= dict.fromkeys([*param.opts, *param.secondary_opts], traits)
    return found


def breaks(old, new, where=""):
    """Yields each change that could break a caller. Additions are none."""
    for key, before in old.items():
        here = f"{where}/{key}"
        if key not in new:
            yield f"{here} is gone"
        elif isinstance(before, dict):
            yield from breaks(before, new[key], here)
        elif not _RULES.get(key, lambda a, b: a == b)(before, new[key]):
            yield f"{here} was {before}, and is {new[key]}"


def _extends(old, new):
    """Only keyword-only parameters with defaults may follow the old ones, which may gain a default."""
    if "**" in old and "**" not in new:
        return False
    old, new = ([each for each in listed if each != "**"] for listed in (old, new))
    added = new[len(old) :]
    kept = len(new) >= len(old) and all(a in (b, b.partition("=")[0]) for a, b in zip(old, new, strict=False))
    return kept and all(each.startswith("KEYWORD_ONLY") and "=" in each for each in added)


_RULES = {"parameters": _extends, "bases": lambda old, new: {*old} <= {*new}}
