"""Input validation shared by the workflows, and propagation of provenance to their results."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from bregma.errors import InputError
from bregma.geometry import Volume
from bregma.provenance import NO_PROVENANCE, HasProvenance, Provenance
from bregma.verdict import Verdict

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# A wrong unit gives a ratio near 1,000; a 30 mm sweep beside a whole-body CT gives about 40.
_MAX_EXTENT_RATIO = 100.0
# Half of the 2 mm that a registration may be off. A qform's rounding error is about 0.1 mm.
_MAX_FORM_CONFLICT_MM = 1.0


def track_inputs(workflow: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a workflow whose result is a dataclass with a `verdict`.

    The verdict becomes at least as severe as that of any input volume, and every volume,
    transform and mesh in the result inherits it together with the provenance of all inputs.
    """
    signature = inspect.signature(workflow)

    @wraps(workflow)
    def run_workflow(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        arguments = signature.bind(*args, **kwargs).arguments
        # In the order of the signature, the scans precede their masks.
        volumes = {name: value for name, value in arguments.items() if isinstance(value, Volume)}
        _check_extents(dict(list(volumes.items())[:2]))
        result: Any = workflow(*args, **kwargs)
        findings = [
            finding for name, volume in volumes.items() for finding in assess_input(name, volume)
        ]
        verdict = add_findings(result.verdict, findings)
        provenance = Provenance(verdict.status).merge(*_find_provenance(list(arguments.values())))
        if verdict is not result.verdict:
            result = replace(result, verdict=verdict)
        return cast(Result, _propagate_provenance(result, provenance))

    return run_workflow


def _check_extents(scans: Mapping[str, Volume]) -> None:
    """Raise InputError if the fields of view differ enough in size to imply a wrong unit."""
    extents = {
        name: float(np.max(scan.grid.spacing * scan.grid.shape)) for name, scan in scans.items()
    }
    if extents and max(extents.values()) > _MAX_EXTENT_RATIO * min(extents.values()):
        sizes = " and ".join(f"{name} is {extent:.4g} mm wide" for name, extent in extents.items())
        raise InputError(
            f"the scans' sizes can't be those of one subject: {sizes}. "
            "Check the spatial unit and the voxel size in each header"
        )


def assess_input(name: str, item: HasProvenance) -> Iterator[Verdict]:
    """Yield the findings that the provenance and header of the input `name` imply."""
    if (status := item.provenance.status) in ("review", "fail"):
        yield Verdict.from_reason(
            status, f"The input {name} comes from a result with the verdict `{status}`."
        )
    if (
        isinstance(item, Volume)
        and (conflict_mm := item.grid.forms.conflict_mm) > _MAX_FORM_CONFLICT_MM
    ):
        yield Verdict.from_reason(
            "review",
            f"The qform and sform of the input {name} disagree by up to {conflict_mm:.1f} mm, "
            "so programs place it differently. The result holds for the sform; "
            "ITK and ANTs may use the qform.",
        )


def add_findings(verdict: Verdict, findings: Iterable[Verdict]) -> Verdict:
    """Return `verdict` with the `findings` that it lacks, and with all of its own reasons."""
    new_findings = [
        finding for finding in findings if not set(finding.reasons) <= set(verdict.reasons)
    ]
    if not new_findings:
        return verdict
    worst = Verdict.from_findings([verdict, *new_findings])
    return Verdict(worst.status, tuple(dict.fromkeys([*worst.reasons, *verdict.reasons])))


def _propagate_provenance(value: Any, provenance: Provenance) -> Any:
    """Return a shallow copy of `value` in which every nested item inherits `provenance`."""
    if isinstance(value, HasProvenance):
        return value.inherit_provenance(provenance)
    children = _get_children(value)
    updated = {key: _propagate_provenance(child, provenance) for key, child in children.items()}
    if all(updated[key] is child for key, child in children.items()):
        return value
    if isinstance(value, dict):
        return updated
    if isinstance(value, list | tuple):
        return type(value)(updated.values())
    duplicate = copy.copy(value)  # Unlike `replace`, this keeps cached properties.
    for name, child in updated.items():
        object.__setattr__(duplicate, name, child)
    return duplicate


def _find_provenance(value: object) -> Iterator[Provenance]:
    if not isinstance(value, HasProvenance):
        for child in _get_children(value).values():
            yield from _find_provenance(child)
    elif value.provenance != NO_PROVENANCE:
        yield value.provenance


def _get_children(value: object) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if type(value) in (list, tuple) else {}
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return {}
