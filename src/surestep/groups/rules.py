"""Groups from an ordered list of rules on names and roles."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from surestep.groups.builders import Group, group, not_negative
from surestep.groups.roles import ROLES, Member, Role, members_of

# Keys that a rule's options may not set, each with the argument to use instead.
_RESERVED = {"lr": "lr_mult", "weight_decay": "decay_mult", "params": "match", "param_names": "match"}


@dataclass(frozen=True)
class Rule:
    """Selects parameters by name and role, and says how their group differs from the defaults.

    Args:
        match: a glob on the whole name, in which `*` also spans dots. Any name of a tied parameter counts.
        role: `"weight"`, `"embedding"`, `"norm"` or `"bias"`; None for all of them.
        lr_mult: multiplies the learning rate.
        decay_mult: multiplies the weight decay.
        options: other keys of the group, such as `betas`, `master` or `name`.
    """

    match: str = "*"
    role: Role | None = None
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.match, str):
            raise ValueError(f"match={self.match!r}: must be one glob, such as 'head.*'")
        if self.role is not None and self.role not in ROLES:
            raise ValueError(f"role={self.role!r}: must be None or one of {', '.join(ROLES)}")
        not_negative("lr_mult", self.lr_mult)
        not_negative("decay_mult", self.decay_mult)
        if self.options is None:
            return
        if not isinstance(self.options, Mapping):
            raise ValueError(f"options={self.options!r}: must be a mapping, such as {{'momentum': 0.9}}")
        for key, instead in _RESERVED.items():
            if key in self.options:
                raise ValueError(f"options has {key!r}, which the rule sets itself: use {instead}")
        object.__setattr__(self, "options", copy.deepcopy(dict(self.options)))


def from_rules(model: nn.Module, rules: Iterable[Rule], lr: float, weight_decay: float) -> list[Group]:
    """One group per rule, in order, then one named "default" for whatever no rule took.

    A parameter goes to the first rule that matches it. A rule that is left with nothing is an error.
    """
    lr, weight_decay = not_negative("lr", lr), not_negative("weight_decay", weight_decay)
    if not isinstance(rules, Iterable):
        raise ValueError(f"rules={rules!r}: must be a list of Rule")
    members = left = members_of(model)
    groups = []
    for number, rule in enumerate(rules):
        if not isinstance(rule, Rule):
            raise ValueError(f"rules[{number}]={rule!r}: must be a surestep.groups.Rule")
        taken = {member.parameter: member for member in left if _matches(rule, member)}
        if not taken:
            raise ValueError(f"rule {number} ({_label(rule)}) matches nothing: {_why_unused(rule, members)}")
        left = [member for member in left if member.parameter not in taken]
        made = group(_label(rule), taken.values(), weight_decay * rule.decay_mult, lr=lr * rule.lr_mult)
        groups.append(made | copy.deepcopy(dict(rule.options or {})))
    if left:
        groups.append(group("default", left, weight_decay, lr=lr))
    return groups


def _matches(rule: Rule, member: Member) -> bool:
    return rule.role in (None, member.role) and any(fnmatchcase(name, rule.match) for name in member.names)


def _label(rule: Rule) -> str:
    if rule.role is None:
        return rule.match
    return rule.role if rule.match == "*" else f"{rule.match} {rule.role}"


def _why_unused(rule: Rule, members: list[Member]) -> str:
    if any(_matches(rule, member) for member in members):
        return "earlier rules took all of its parameters; move it up or remove it"
    if roles := sorted({member.role for member in members if _matches(Rule(rule.match), member)}):
        return f"the parameters that fit {rule.match!r} are {', '.join(roles)}; change its role or remove it"
    names = [name for member in members for name in member.names]
    nearest = difflib.get_close_matches(rule.match, names, n=1, cutoff=0)[0]
    return f"a glob must cover a whole name, and the nearest name is {nearest!r}"
