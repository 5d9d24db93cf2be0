"""What a diagnosis tells the user, and how it is worded."""

from __future__ import annotations

import linecache
import math
import os
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from surestep.errors import listing, printable
from surestep.insight.tracing.rerun import Result
from surestep.insight.tracing.sites import Site
from surestep.insight.tracing.tracer import Origin

__all__ = ["Finding"]

_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "float64"}


@dataclass(frozen=True, repr=False)
class Finding:
    """The result of `diagnose`. Print it. It is true if the batch would make its window a skip."""

    cause: str | None
    """None, "batch", "weight", "buffer", "overflow", "loss scale", "mask", "undefined" or "unknown"."""
    phase: str | None
    """The pass in which it starts: "forward" or "backward"."""
    module: str | None
    """The name of the innermost module: "" for the model itself, and None for the loss function."""
    operation: str | None
    """Torch's name for it, such as "addmm" or "SqrtBackward0"."""
    line: str | None
    """The innermost line outside torch, as "file:number". For a backward pass, that of its forward pass."""
    bad_inputs: list[str]
    """The tensors of the batch that were not finite already, whether or not they did harm."""
    bad_weights: list[str]
    """The same for the parameters."""
    culprits: list[str]
    """The parameters whose gradient was not finite."""
    in_fp32: bool | None
    """Whether it also fails in fp32 with no loss scale. None if that could not be tried."""
    safe_scale: float | None
    """For an overflow in the backward pass, the first of the loss scale's halves at which there is none."""
    rank: int | None
    """Whose batch it is about, if the ranks ran together."""
    _text: str = field(compare=False)

    def __bool__(self) -> bool:
        return self.cause is not None

    def __repr__(self) -> str:
        return self._text


class Evidence(NamedTuple):
    result: Result
    bad_inputs: list[str]
    bad_weights: list[str]
    scale: float
    in_fp32: bool | None
    safe_scale: float | None


def finding_from(evidence: Evidence) -> Finding:
    result, origin = evidence.result, evidence.result.origin
    cause = origin and origin.cause
    if evidence.safe_scale is not None and evidence.safe_scale >= 1:
        cause = "loss scale"
    return Finding(
        cause=cause,
        phase=origin.site.phase if origin else None,
        module=origin.site.module if origin else None,
        operation=origin.site.operation or None if origin else None,
        line=origin.site.line if origin else None,
        bad_inputs=evidence.bad_inputs,
        bad_weights=evidence.bad_weights,
        culprits=list(result.culprits),
        in_fp32=evidence.in_fp32,
        safe_scale=evidence.safe_scale,
        rank=result.rank if origin else None,
        _text=_fault(evidence, origin, cause) if origin and cause else _no_fault(evidence),
    )


def _no_fault(evidence: Evidence) -> str:
    if evidence.result.dropped:
        return "No fault: this micro-batch has weight 0, so it is dropped whatever its loss is."
    scaled = f" at loss scale {evidence.scale:g}" if evidence.scale != 1 else ""
    text = f"No fault: the loss ({evidence.result.loss:.4g}) and every gradient are finite{scaled}."
    if harmless := evidence.bad_inputs + evidence.bad_weights:
        text += f" Not finite, but harmless here: {listing(harmless)}."
    return text


def _fault(evidence: Evidence, origin: Origin, cause: str) -> str:
    site, result = origin.site, evidence.result
    why, advice = _story(evidence, origin, cause)
    effect = f"the loss is {result.loss}"
    if math.isfinite(result.loss):
        effect = f"the loss is finite, but not the gradient of {listing(result.culprits, 3)}"
        if site.phase == "forward" and cause not in ("weight", "buffer"):
            advice += "; masking the result is too late, as the backward pass multiplies it by 0"
    before = [
        f"not finite: {listing(names, 3)}" if names else "finite"
        for names in (evidence.bad_inputs, evidence.bad_weights)
    ]
    rows = {
        "line": _quoted(site.line),
        "why": why,
        "effect": effect,
        "batch": before[0],
        "weights": before[1],
        "in fp32": {True: "it fails too", False: "all is finite", None: "could not be tried"}[
            evidence.in_fp32
        ],
        "to do": advice,
    }
    verb = "enters" if cause in ("batch", "weight", "buffer", "unknown") else "starts in"
    rank = "" if result.rank is None else f", on rank {result.rank}"
    title = f"{origin.bad} {verb} the {site.phase} pass of {_place(site)}{rank}"
    lines = [title, *(f"  {label:8} {text}" for label, text in rows.items() if text)]
    return "\n".join(map(printable, lines))


def _story(evidence: Evidence, origin: Origin, cause: str) -> tuple[str, str]:
    """Why it happened, and what to do."""
    site, bad, source = origin.site, origin.bad, origin.source
    operation, dtype = site.operation, _DTYPES.get(origin.dtype, str(origin.dtype))
    held = f"{source} held {bad} before the pass"
    if cause == "batch":
        return held, "clean or drop such samples where the data is loaded"
    if cause in ("weight", "buffer") and evidence.in_fp32 is False:
        return held, f"its master is too large for {dtype}: name it in keep_fp32, or use bf16"
    if cause in ("weight", "buffer"):
        return held, "check how it was initialised, loaded or edited, or go back to a checkpoint"
    if cause == "unknown":
        why = f"{operation or 'it'} was given {bad} that no operation of this pass made"
        return why, "check the tensors that are kept outside the model and the batch, and any custom kernel"
    if cause == "mask":
        return _mask_story(origin)
    if cause == "undefined":
        if site.phase == "backward":
            why = f"{operation} meets a point with no finite slope, such as a root, a norm or a power at 0"
        else:
            why = f"{operation} has no finite value for its input, as in 0/0, log(0) or a negative root"
        if evidence.in_fp32 is False:
            return why, "compute this in fp32, as half may round an input or an epsilon away; or clamp it"
        return why, "keep the input away from that point: clamp it, or add an epsilon before the operation"

    what = "a value that is cast" if operation in ("to_copy", "ToCopyBackward0") else operation
    what = "the loss scale" if site.phase == "backward" and site.line is None else what
    why = f"{what} overflows {dtype}, whose largest value is {torch.finfo(origin.dtype).max:.5g}"
    if origin.peak is not None and origin.peak > torch.finfo(origin.dtype).max:
        why = f"{what} reaches {origin.peak:.5g}, and {dtype} ends at {torch.finfo(origin.dtype).max:.5g}"
    if cause == "loss scale":
        return (
            f"{why}; only the loss scale of {evidence.scale:g} takes it there",
            f"use a scale of {evidence.safe_scale:g} or less; a dynamic one gets there if min_scale lets it",
        )
    if evidence.in_fp32 or origin.dtype != torch.float16:
        return why, "the values have blown up: lower the rate, normalise the input, or use a stable formula"
    if evidence.safe_scale is not None:
        return why, f"use bf16, or scale the loss down: it takes a loss scale of {evidence.safe_scale:g}"
    return why, "use bf16, or compute this in fp32, or keep its values smaller; no loss scale helps"


def _mask_story(origin: Origin) -> tuple[str, str]:
    operation = origin.site.operation
    if origin.mask is None:
        why = f"{operation or 'it'} brings in {origin.bad}, and nothing takes it out again"
        return why, "leave the masked entries out of the loss, or mask with a finite value"
    source = origin.source or f"{origin.mask.operation} at {_shortened(origin.mask.line)}"
    if "softmax" in operation:
        why = f"{operation} is given a whole row of -inf, from {source}"
        return why, "leave one entry of each row unmasked, or mask with a finite value such as -1e4"
    why = f"{operation} makes {origin.bad} of an infinite mask, from {source}"
    if "nll_loss" in operation:
        return why, "a target is among the masked classes: unmask it, or ignore that sample"
    return why, "leave the masked entries out of this arithmetic (0 × inf is NaN), or use a finite mask"


def _place(site: Site) -> str:
    if site.module is None:
        return "the loss function"
    call = f", call {site.call}" if site.call > 1 else ""
    return f"{site.module or 'the model itself'} ({site.kind}{call})"


def _shortened(line: str | None) -> str:
    return (line or "an unknown line").removeprefix(os.getcwd() + os.sep).rpartition(f"-packages{os.sep}")[2]


def _quoted(line: str | None) -> str | None:
    if line is None:
        return None
    file, _, number = line.rpartition(":")
    return f"{_shortened(line)}  {linecache.getline(file, int(number)).strip()}".strip()
