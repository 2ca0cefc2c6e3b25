"""The parameter lists in ITK's text and MATLAB transform files.

ITK's readers treat missing values as zero, drop all transforms but the first, and overflow a buffer
on a list that is too long. They therefore receive only parameters validated here.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from bregma.compute import Array
from bregma.errors import InputError
from bregma.geometry import Affine, Grid

_PARAMETER_COUNTS = {
    "IdentityTransform": 0,
    "TranslationTransform": 3,
    "VersorTransform": 3,
    "ScaleTransform": 3,
    "ScaleLogarithmicTransform": 3,
    "Euler3DTransform": 6,
    "VersorRigid3DTransform": 6,
    "Similarity3DTransform": 7,
    "QuaternionRigidTransform": 7,
    "ScaleVersor3DTransform": 9,
    "AffineTransform": 12,
    "MatrixOffsetTransformBase": 12,
    "ComposeScaleSkewVersor3DTransform": 12,
    "ScaleSkewVersor3DTransform": 15,
}
_CENTRELESS_TYPES = ("IdentityTransform", "TranslationTransform")
_GRID_TYPES = ("BSplineTransform", "BSplineDeformableTransform", "DisplacementFieldTransform")
_MAX_PARAMETER_MAGNITUDE = 1e7  # Heuristic: far beyond any coordinate of a head in mm.
_GRID_FIXED_COUNT = 18  # Size, origin, spacing and a 3 x 3 direction matrix.
_MATLAB_HEADER_BYTES, _MATLAB_FLOAT32 = 20, 10
_TRUNCATED_MESSAGE = "the file is truncated, or lacks some of its parameters"


class TransformParameters(NamedTuple):
    """The parameters of one transform, whose `kind` is an ITK type name.

    An example of `kind` is AffineTransform_double_3_3.
    """

    kind: str
    parameters: Array
    fixed: Array

    def to_text(self, comment: str = "") -> str:
        """Return a text file. `comment` shares a line, since some readers count comment lines."""
        parameters, fixed_parameters = (" ".join(map(repr, part.tolist())) for part in self[1:])
        heading = f"#Transform 0 {comment}".rstrip()
        return (
            f"#Insight Transform File V1.0\n{heading}\nTransform: {self.kind}\n"
            f"Parameters: {parameters}\nFixedParameters: {fixed_parameters}\n"
        )

    def to_matlab(self) -> bytes:
        """Return a MATLAB level 4 file with two column vectors of little-endian doubles."""
        return b"".join(
            struct.pack("<5i", 0, len(values), 1, 0, len(name) + 1)
            + f"{name}\0".encode()
            + values.astype("<f8").tobytes()
            for name, values in ((self.kind, self.parameters), ("fixed", self.fixed))
        )


_UnvalidatedParameters = tuple[str, Array | None, Array | None]


def parse_text(text: str) -> list[TransformParameters]:
    """Return the transform in a text file, or the steps of a composite, the last applied first."""
    blocks = re.split(r"(?m)^[ \t]*Transform[ \t]*:", text)[1:]
    return _validate_steps(
        (
            block.partition("\n")[0].strip(),
            _parse_numbers(block, "Parameters"),
            _parse_numbers(block, "FixedParameters"),
        )
        for block in blocks
    )


def parse_matlab(contents: bytes) -> list[TransformParameters]:
    """Return the transform in a binary .mat file, or the steps of a composite."""
    variables = list(_read_matlab_variables(contents))
    pairs = zip_longest(variables[::2], variables[1::2])
    return _validate_steps(
        (first[0], first[1], second[1] if second else None) for first, second in pairs
    )


def _parse_numbers(block: str, name: str) -> Array | None:
    lines = re.findall(rf"(?m)^[ \t]*{name}[ \t]*:(.*)", block)
    if len(lines) > 1:
        raise InputError(f"a transform has {len(lines)} lines of {name}")
    return np.array(lines[0].split(), float) if lines else None


def _read_matlab_variables(contents: bytes) -> Iterator[tuple[str, Array]]:
    end = 0
    while end < len(contents):
        if end + _MATLAB_HEADER_BYTES > len(contents):
            raise InputError(_TRUNCATED_MESSAGE)
        precision, row_count, column_count, _, name_length = struct.unpack_from(
            "<5I", contents, end
        )
        dtype, start = (
            np.dtype("<f4" if precision == _MATLAB_FLOAT32 else "<f8"),
            end + _MATLAB_HEADER_BYTES + name_length,
        )
        name = contents[end + _MATLAB_HEADER_BYTES : start - 1].decode("ascii", "replace")
        if (end := start + row_count * column_count * dtype.itemsize) > len(contents):
            raise InputError(_TRUNCATED_MESSAGE)
        yield name, np.frombuffer(contents, dtype, row_count * column_count, start)


def _validate_steps(candidates: Iterable[_UnvalidatedParameters]) -> list[TransformParameters]:
    steps = list(candidates)
    if steps and steps[0][0].startswith("CompositeTransform"):
        del steps[0]
    elif len(steps) > 1:
        raise InputError(f"the file lists {len(steps)} transforms, but isn't a composite of them")
    if not steps:
        raise InputError(_TRUNCATED_MESSAGE)
    return [_validate_parameters(*step) for step in steps]


def _validate_parameters(
    kind: str, parameters: Array | None, fixed_parameters: Array | None
) -> TransformParameters:
    if parameters is None or fixed_parameters is None:
        raise InputError(_TRUNCATED_MESSAGE)
    name = match[1] if (match := re.fullmatch(r"(\w+)_(double|float)_3_3", kind)) else ""
    if name not in (*_PARAMETER_COUNTS, *_GRID_TYPES):
        raise InputError(
            f"expected a 3D transform of a kind that SimpleITK reads, received {kind!r}"
        )
    if not all(
        (np.abs(part) < _MAX_PARAMETER_MAGNITUDE).all() for part in (parameters, fixed_parameters)
    ):
        raise InputError(
            f"some transform parameters are not finite, or exceed {_MAX_PARAMETER_MAGNITUDE:.0e}"
        )
    if name in _CENTRELESS_TYPES:
        fixed_parameters = fixed_parameters[:0]
    elif len(fixed_parameters) not in (
        (_GRID_FIXED_COUNT,) if name in _GRID_TYPES else (3, 3 + ("Euler" in name))
    ):
        raise InputError(
            f"the file is truncated or corrupt: it has {len(fixed_parameters)} fixed parameters"
        )
    expected = (
        3 * _decode_grid(fixed_parameters).size if name in _GRID_TYPES else _PARAMETER_COUNTS[name]
    )
    if len(parameters) != expected:
        raise InputError(f"expected {expected} parameters, received {len(parameters)}")
    return TransformParameters(kind, parameters, fixed_parameters)


def _decode_grid(fixed_parameters: Array) -> Grid:
    shape, origin, spacing, *direction = fixed_parameters.reshape(6, 3)
    if (shape != shape.round()).any():
        raise InputError(f"expected integer grid sizes, received {shape.tolist()}")
    return Grid(tuple(shape), Affine.from_linear((0, 0, 0), direction * spacing, origin).matrix)
