"""Mutate small valid files, and check that each reader gives a result or a clear refusal.

    python tools/fuzz.py --seconds 600 [TARGET ...] [--seed N] [--keep DIR]

A fault is any other exception, a refusal that doesn't name the file or runs to pages, a result that
isn't finite, or a case that takes over 2 CPU seconds or adds 500 MB to the peak memory. A crash or
a hang in native code ends the run, and leaves its file in a temporary directory. Needs Unix.
"""

import argparse
import faulthandler
import gzip
import io
import json
import logging
import random
import re
import resource
import signal
import socket
import struct
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import encapsulate

import bregma
from bregma import Affine, Grid, InputError, Mesh, Points, Provenance, Volume, Warp
from bregma.cortex.hemisphere import Hemisphere
from bregma.cortex.label_files import read_surface_labels, write_surface_labels
from bregma.cortex.parcellation import CorticalRegion, Parcellation
from bregma.cortex.reconstruction import Cortex
from bregma.cortex.reconstruction_file import (
    StoredReconstruction,
    read_reconstruction,
    write_reconstruction,
)
from bregma.cortex.scan_quality import ScanQuality
from bregma.cortex.surface_quality import SurfaceQuality
from bregma.datasets.ages import _read_bids_age
from bregma.datasets.bids_filters import read_bids_filters
from bregma.datasets.mask_table import read_cohort_table
from bregma.datasets.training_pairs import find_training_pairs
from bregma.execution.previous_result import read_previous_result
from bregma.fcd.classifier_file import write_classifier
from bregma.fcd.norms_file import DEFAULT_NORMS
from bregma.geometry.meshes.sphere import get_icosphere
from bregma.io import igtl, lta
from bregma.io.dicom import writer
from bregma.io.files import compute_sha256
from bregma.io.images import compute_input_sha256
from bregma.io.plus_sequences import read_probe_calibration
from bregma.io.points import read_point_sets
from bregma.io.ranks import read_ranks
from bregma.io.series import open_series
from bregma.io.summary import SUMMARY_FORMAT
from bregma.preprocessing.brain_preparation import Brain
from bregma.synthesis.presets import PRESETS, Weights
from bregma.synthesis.weights import read_bundled_weights, read_weights, write_weights
from bregma.verdict import Verdict

MAX_CPU_SECONDS, MAX_MEGABYTES = 2, 500

GRID = Grid.from_centre(
    (5, 6, 4), Affine.rigid((10, 20, 30)).matrix[:3, :3] * (1, 1, 2), (3, -4, 5)
)
PROVENANCE = Provenance("fail", True, False, "MR", frozenset(["a1" * 32]), frozenset(["0f3c"]))
IMAGE = Volume(np.arange(GRID.size, dtype=np.int16).reshape(GRID.shape), GRID, (), PROVENANCE)
POSE = Affine.rigid((5, -7, 9), (1.5, -2, 30)).inherit_provenance(PROVENANCE)
POINTS = Points(np.array([[1.5, -2.25, 3], [-10, 20, 30.125], [7, 8, 9]]), ("AC", "P;C", "=é"))
POINTS = POINTS.inherit_provenance(PROVENANCE)

NUMBERS = [*b"0 -1 1 2 65536 4294967296 1e9 1e308 1e999 1e-320 nan inf 1,5 0x10 1_0".split(), b""]
DELIMITERS = [*(bytes([mark]) for mark in b"\0\n\r\t \"',;:=#%[]{}()-.1a\xff"), "\u2028".encode()]
BINARY_VALUES = [
    np.array(value, order + kind).tobytes()
    for order in "<>"
    for kind, values in {
        "i2": (0, -1, 7, 700, 32767),
        "i4": (0, -1, 700, 2**31 - 1),
        "f4": (np.nan, np.inf, 1e30, 1e-30, -1),
    }.items()
    for value in values
]


@dataclass(frozen=True)
class Target:
    """A reader, a function that writes valid seed files for it, and its relative CPU time."""

    read: Callable[[Path], object]
    write_seeds: Callable[[Path], list[Path]]
    time_weight: float
    is_text: bool = True
    header_bytes: int = 1 << 30  # Mutations start within this many bytes; if negative, of the end.


def mutate_bytes(data: bytes, target: Target, rng: random.Random) -> bytes:
    """Return `data` after one to four mutations, most of which preserve binary offsets."""
    for _ in range(rng.choice((1, 1, 2, 4))):
        offset = rng.randrange(min(len(data), abs(target.header_bytes)) + 1)
        offset = offset if target.header_bytes > 0 else len(data) - offset
        end = offset + rng.choice((1, 2, 8, 40))
        kinds = ("bit", "cut", "drop", "number")
        kinds += ("mark", "run", "lines", "number") * 2 if target.is_text else ("word", "bit") * 5
        match rng.choice(kinds):
            case "bit" if offset < len(data):
                data = (
                    data[:offset]
                    + bytes([data[offset] ^ 1 << rng.randrange(8)])
                    + data[offset + 1 :]
                )
            case "cut":
                data = data[:offset]
            case "drop":
                data = data[:offset] + data[end:]
            case "word":
                word, offset = rng.choice(BINARY_VALUES), offset // 2 * 2
                data = data[:offset] + word + data[offset + len(word) :]
            case "mark":
                data = data[:offset] + rng.choice(DELIMITERS) + data[offset:]
            case "run":  # for patterns that backtrack
                fragment = rng.choice([*DELIMITERS, data[offset:end]])
                data = (
                    data[:offset]
                    + (fragment * rng.choice((2, 3, 50) * 9 + (30_000,)))[:60_000]
                    + data[offset:]
                )
            case "lines":
                lines = data.split(b"\n")
                line = rng.choice(lines)
                lines.insert(rng.randrange(len(lines)), line)
                if rng.random() < 0.6:
                    del lines[rng.randrange(len(lines))]
                data = b"\n".join(lines)
            case "number" if number_match := re.compile(rb"-?[\d.]+").search(data, offset):
                number = rng.choice(NUMBERS)
                if not target.is_text:
                    number = number.ljust(len(number_match[0]))[: len(number_match[0])]
                data = data[: number_match.start()] + number + data[number_match.end() :]
    return data


def write_files(directory, write, *names):
    for name in names:
        write(directory / name)
    return [directory / name for name in names]


def create_text_writer(**files):
    """Return a seed writer for `files`, in whose names the last underscore stands for a dot."""

    def write_seeds(directory):
        bregma.write_image(IMAGE, directory / "a.nii")  # for tables to refer to
        paths = [directory / ".".join(name.rsplit("_", 1)) for name in files]
        for path, text in zip(paths, files.values(), strict=True):
            path.write_text(text, "utf-8")
        return paths

    return write_seeds


def write_point_seeds(directory):
    pairs = partial(bregma.write_points, POINTS, paired_with=POINTS)
    singles = write_files(
        directory, partial(bregma.write_points, POINTS), "p.tag", "p.fcsv", "p.mrk.json"
    )
    return singles + write_files(directory, pairs, "pairs.tag")


def write_lta_seeds(directory):
    text = lta.format_lta(POSE, GRID, GRID.with_spacing(2))
    return create_text_writer(ras_lta=text, voxels_lta=text.replace("type = 1", "type = 0"))(
        directory
    )


def write_itk_seeds(directory):
    spline = sitk.BSplineTransform(3)
    field = sitk.DisplacementFieldTransform(sitk.Image([2, 2, 2], sitk.sitkVectorFloat64))
    steps = [sitk.Euler3DTransform((1, 2, 3), 0.1), sitk.TranslationTransform(3, (4, 5, 6))]
    for name, parts in {"linear.tfm": steps, "dense.tfm": [steps[0], field, spline]}.items():
        sitk.WriteTransform(sitk.CompositeTransform(parts), directory / name)
    plain = write_files(directory, partial(bregma.write_transform, POSE), "affine.tfm")
    return [*plain, directory / "linear.tfm", directory / "dense.tfm"]


def create_image_writer(*names):
    return lambda directory: write_files(directory, partial(bregma.write_image, IMAGE), *names)


def write_nifti_seeds(directory):
    (plain,) = create_image_writer("i.nii")(directory)
    (directory / "z.nii.gz").write_bytes(gzip.compress(plain.read_bytes(), mtime=0))
    return [plain, plain, plain, directory / "z.nii.gz"]


def create_transform_writer(transform, *names):
    return lambda directory: write_files(
        directory, partial(bregma.write_transform, transform), *names
    )


def write_dicom_seeds(directory):
    """Write slices, each of which is a seed and is read with the rest of its directory."""
    shared = writer.create_derived_header(Dataset(), "fuzz", "2.25.1")
    shared.SeriesInstanceUID = "2.25.2"
    shared.SeriesTime = shared.ContentTime = "120000"
    shared.SeriesDate = shared.ContentDate = "20200101"
    for dataset in writer.encode_slices(IMAGE, shared):
        dataset.SOPInstanceUID = f"2.25.1{dataset.InstanceNumber}"
        (directory / f"{dataset.InstanceNumber}.dcm").write_bytes(writer.encode_dataset(dataset))
    return sorted(directory.glob("*.dcm"))


def write_dicom_echoes(directory):
    """Two echoes without preambles, whose spacing changes with their slice thickness."""
    paths = write_dicom_seeds(directory)
    for path, height, thickness in zip(paths, (0, 2, 6, 10), (2, 2, 4, 4), strict=True):
        dataset = dcmread(path)
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.ImagePositionPatient, dataset.SliceThickness = [0, 0, height], thickness
        path.unlink()
        for echo in (1, 2):
            dataset.EchoNumbers, dataset.EchoTime = echo, 10 * echo
            path.with_stem(f"{path.stem}e{echo}").write_bytes(writer.encode_dataset(dataset)[132:])
    return sorted(directory.glob("*.dcm"))


def write_compressed_dicom_seeds(directory):
    """Write one slice each as lossless JPEG, JPEG-LS, JPEG 2000 and RLE."""
    paths = write_dicom_seeds(directory)
    encoders = {
        uid.JPEGLosslessSV1: partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=16),
        uid.JPEGLSLossless: imagecodecs.jpegls_encode,
        uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="j2k"),
    }
    for path, syntax in zip(paths, [*encoders, uid.RLELossless], strict=True):
        dataset = dcmread(path)
        if syntax in encoders:
            frame = encoders[syntax](dataset.pixel_array.astype(np.uint16))
            dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encapsulate([frame]), syntax
            dataset["PixelData"].VR = "OB"
        else:
            dataset.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
        dataset.save_as(path)
    return paths


def write_checkpoint_seeds(directory):
    """Write a narrow ResViT-3D whose tensors share one value, so that mutations hit the pickle."""
    import torch

    from bregma.synthesis.network_factory import NETWORK_CLASSES

    config = replace(PRESETS["resvit-3d"][0], width=2)
    with torch.device("meta"):
        state = NETWORK_CLASSES[config.family](config).state_dict()
    value = torch.zeros(())
    checkpoint = {"G": {name: value.expand(tensor.shape) for name, tensor in state.items()}}
    return write_files(directory, partial(torch.save, checkpoint), "w.pth")


def write_norms_seeds(directory):
    """Write uncompressed norms with truncated arrays, so that mutations reach the headers."""
    with np.load(DEFAULT_NORMS) as stored:
        arrays = {name: array[:2, ...] if array.ndim else array for name, array in stored.items()}
    np.savez(
        directory / "n.npz", **{name: a[..., :3] if a.ndim else a for name, a in arrays.items()}
    )
    return [directory / "n.npz"]


def write_classifier_seeds(directory):
    return write_files(
        directory, partial(write_classifier, bregma.read_classifier()), "c.safetensors"
    )


def write_weights_seeds(directory):
    weights = Weights(read_bundled_weights().config, {"w": np.ones((2, 3), np.float32)}, ("seed",))
    return write_files(directory, partial(write_weights, weights), "w.safetensors")


def create_surface_writer(*names):
    mesh = Mesh(np.eye(4, 3) * 9, np.array([[0, 1, 2], [0, 3, 1], [1, 3, 2], [2, 3, 0]]))
    mesh = mesh.inherit_provenance(PROVENANCE)
    return lambda directory: write_files(directory, partial(bregma.write_mesh, mesh), *names)


def write_surface_label_seeds(directory):
    regions = {1: CorticalRegion("first", (9, 8, 7)), 2: CorticalRegion("second", (1, 2, 3))}
    write = partial(write_surface_labels, Parcellation(np.array([0, 1, 2, 2]), regions), "lh")
    return write_files(directory, write, "lh.a.annot", "lh.a.label.gii")


def write_igtl_seeds(directory):
    """Write a message without a checksum, so that mutations reach the body's parser."""
    message = igtl.encode_image_message(IMAGE, "sweep")
    (directory / "m.igtl").write_bytes(message[:50] + bytes(8) + message[58:])
    return [directory / "m.igtl"]


def write_sub_volumes(directory):
    """One stream of two IMAGE messages without checksums, each with half of the slices."""
    message, size = igtl.encode_image_message(IMAGE, "sweep"), (*GRID.shape[:2], 2)
    bodies = [
        message[58:118] + struct.pack(">6H", 0, 0, z, *size) + IMAGE.data.T[z : z + 2].tobytes()
        for z in (0, 2)
    ]
    stream = b"".join(message[:42] + struct.pack(">2Q", len(body), 0) + body for body in bodies)
    (directory / "m.igtl").write_bytes(stream)
    return [directory / "m.igtl"]


def read_message(path):
    """Read the file through a socket pair. Only an InputError counts as a refusal."""
    sender, receiver = socket.socketpair()
    with receiver:
        with sender:
            sender.sendall(path.read_bytes())
        try:
            assembler, volume = igtl.VolumeAssembler(), None
            while message := igtl.receive_message(receiver):
                volume = assembler.add_message(*message)
            assembler.check_complete()
            return volume and volume.grid.corners
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def read_mapped_corners(path, **options):
    """Read a transform and apply it, since it must also be usable."""
    return bregma.read_transform(path, **options)(GRID.corners)


def read_image_corners(path):
    return bregma.read_image(path).grid.corners


def write_sequence_seeds(directory):
    """Write PLUS sequences whose raw pixels are text."""
    fields = "".join(
        f"Seq_Frame000{index}_{name}\n"
        for index, offset in enumerate((0, 0.7, 2))
        for name in (
            f"ImageToTrackerTransform:=0.3 0 0 1 0 0.3 0 2 0 0 1 {offset} 0 0 0 1",
            "ReferenceToTrackerTransform:=0 1 0 5 -1 0 0 6 0 0 1 7 0 0 0 1",
            "ImageStatus:=OK",
        )
    )
    pixels = "abcdefgh" * 9
    return create_text_writer(
        s_mha=f"DimSize = 6 4 3\n{fields.replace(':=', ' = ')}ElementType = MET_UCHAR\n"
        f"ElementDataFile = LOCAL\n{pixels}",
        s_nrrd=f"NRRD0004\nsizes: 6 4 3\ntype: uint8\nencoding: raw\n{fields}\n{pixels}",
    )(directory)


def write_vector_seeds(directory, *, is_segmentation=False):
    """Write fields, or a layered segmentation, as 3D Slicer does."""
    values = np.arange(81, dtype=np.uint8 if is_segmentation else np.float32) % 2
    image = sitk.GetImageFromArray(values.reshape(3, 3, 3, 3), isVector=True)
    for index in range(3 if is_segmentation else 0):
        image.SetMetaData(f"Segment{index}_Layer", str(index))
        image.SetMetaData(f"Segment{index}_LabelValue", "1")
    names = ["v.nrrd"] if is_segmentation else ["v.nrrd", "v.mha"]
    return write_files(directory, partial(sitk.WriteImage, image), *names)


def write_foreign_field_seeds(directory):
    """Write an SPM deformation and an FNIRT field."""
    spm = nibabel.Nifti1Image(GRID.compute_points()[:, :, :, None], GRID.affine)
    spm.header.set_intent("vector", name="Mapping")
    fnirt = nibabel.Nifti1Image(GRID.compute_points() / 50, GRID.affine)
    fnirt.header["intent_code"] = 2006
    return write_files(directory, spm.to_filename, "y.nii") + write_files(
        directory, fnirt.to_filename, "w.nii"
    )


def write_series_seeds(directory):
    """Write a 4D series as NIfTI, as a NIfTI pair and as MGH."""
    image = nibabel.Nifti1Image(np.stack([IMAGE.data] * 3, axis=-1), GRID.affine)
    return write_files(directory, partial(nibabel.save, image), "s.nii", "s.hdr", "s.mgh")


def write_gzipped_minc_seeds(directory):
    """Write MINC 2 inside gzip."""
    (plain,) = create_image_writer("i.mnc")(directory)
    (path := directory / "i.mnc.gz").write_bytes(gzip.compress(plain.read_bytes(), mtime=0))
    return [path]


def read_series(path):
    series = open_series(path)
    return list(series.read_volumes()) if series else read_image_corners(path)


def write_previous_result_seeds(directory):
    """Write the files of an `intraop` result that `--previous` reads, beside its MRI."""
    names = ["sweep/image.nii.gz", "sweep/peak_ranks.nii.gz", "transform.nii.gz"]
    (directory / "sweep").mkdir()
    write_files(directory, partial(bregma.write_image, IMAGE), "mri.nii", *names[:2])
    bregma.write_transform(POSE.to_warp(GRID), directory / names[2])
    summary = SUMMARY_FORMAT | {
        "command": "intraop",
        "verdict": "pass",
        "inputs": {"mri": {"sha256": compute_input_sha256(directory / "mri.nii")}},
        "files": {name: compute_sha256(directory / name) for name in names},
    }
    (directory / "summary.json").write_text(json.dumps(summary, indent=1))
    return [directory / "summary.json"] * 3 + [directory / names[2]]


def create_zero_record(record_type):
    """Return a dataclass of measures, all of which are zero or empty."""
    return record_type(
        *(
            create_zero_record(f.type) if is_dataclass(f.type) else f.type()
            for f in fields(record_type)
        )
    )


def write_reconstruction_seeds(directory):
    """Write a tiny reconstruction's archive and header, which checksums would otherwise shield."""
    grid = Grid.from_centre((12, 12, 12), 1, (-40, -20, 45))
    image = Volume(np.random.default_rng(0).uniform(0.3, 1, grid.shape).astype(np.float32), grid)
    brain = Brain(image, image.as_mask(), Warp(np.zeros((*GRID.shape, 3)), GRID))
    mesh, values = get_icosphere(0).mesh, np.ones(12)
    hemisphere = Hemisphere("lh", mesh, mesh, mesh, values > 0, *[values] * 3, np.ones((12, 5)))
    measures = create_zero_record(ScanQuality), [create_zero_record(SurfaceQuality)]
    cortex = Cortex(brain, None, [hemisphere], *measures, Verdict.from_reason("pass", "Intact."))
    write_reconstruction(StoredReconstruction(cortex, GRID, 30.0), directory / "r.gz", PROVENANCE)
    (directory / "r.npz").write_bytes(gzip.decompress((directory / "r.gz").read_bytes()))
    with np.load(directory / "r.npz") as stored:
        (directory / "r.json").write_text(stored["header"].item())
    return [directory / name for name in ("r.gz", "r.npz", "r.json")]


def read_reconstruction_part(path):
    """Read a reconstruction, after packing a mutated archive or header into a valid container."""
    contents = path.read_bytes()
    if path.suffix == ".json":
        with np.load(path.with_suffix(".npz")) as stored:
            np.savez(archive := io.BytesIO(), **{**stored, "header": contents.decode("latin-1")})
        contents = archive.getvalue()
    if path.suffix != ".gz":
        (path := path.with_name("packed.gz")).unlink(missing_ok=True)
        path.write_bytes(gzip.compress(contents, 1))
    return read_reconstruction(path).cortex.tissue.ribbon.data


TARGETS = {
    "reconstructions": Target(
        read_reconstruction_part, write_reconstruction_seeds, 1, is_text=False
    ),
    "previous results": Target(
        lambda path: read_previous_result(path.parent, path.parent / "mri.nii"),
        write_previous_result_seeds,
        0.5,
    ),
    "PLUS sequences": Target(read_image_corners, write_sequence_seeds, 2),
    "probe calibrations": Target(
        read_probe_calibration,
        create_text_writer(
            c_txt="0.2 0 0 1\n0 0.2 0 2\n0 0 0.2 3\n0 0 0 1\n",
            c_xml='<P><Transform From="Image" To="Probe" '
            'Matrix="1 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1"/></P>',
        ),
        0.25,
    ),
    "MNI transforms": Target(
        read_mapped_corners,
        create_text_writer(
            t_xfm="MNI Transform File\nTransform_Type = Linear;\nInvert_Flag = True;\n"
            "Linear_Transform =\n1 0 0 5\n0 1.1 0 6\n0 0 1 7;\n"
        ),
        0.5,
    ),
    "Slicer fields": Target(read_mapped_corners, write_vector_seeds, 0.5, header_bytes=400),
    "segmentations": Target(
        read_image_corners, partial(write_vector_seeds, is_segmentation=True), 0.5
    ),
    "SPM and FNIRT fields": Target(
        partial(read_mapped_corners, moving=GRID),
        write_foreign_field_seeds,
        1,
        is_text=False,
        header_bytes=400,
    ),
    "4D series": Target(read_series, write_series_seeds, 1, is_text=False, header_bytes=352),
    "gzipped MINC": Target(read_image_corners, write_gzipped_minc_seeds, 0.25, is_text=False),
    "point tables": Target(
        partial(read_point_sets, axes="ras"),
        create_text_writer(
            slicer_csv="label,l,p,s,defined\nAC,-1.5,2.25,3,1\nPC,10,-20,30.125,1\n",
            excel_csv="Case 7 (RAS);;;\nName;x (mm);y (mm);z (mm)\nAC;1,5;-2,25;3\nMean;1;2;3\n",
            pairs_tsv="mri_x\tmri_y\tmri_z\tus_x\tus_y\tus_z\n1\t2\t3\t4\t5\t6\n",
            bare_csv="1.5,2,3\n4,5,6e1\n",
        ),
        4,
    ),
    "point files": Target(partial(read_point_sets, axes="ras"), write_point_seeds, 4),
    "LTA": Target(read_mapped_corners, write_lta_seeds, 3),
    "text matrices": Target(
        partial(read_mapped_corners, format="fsl", fixed=GRID, moving=GRID),
        create_text_writer(flirt_mat="0.9 0.1 0 5\n-0.1 0.9 0 6 # y\n0 0 1.1 -7\n0 0 0 1\n"),
        1,
    ),
    "ITK text": Target(read_mapped_corners, write_itk_seeds, 3),
    "ITK binary": Target(
        read_mapped_corners, create_transform_writer(POSE, "affine.mat"), 1, is_text=False
    ),
    "cohort tables": Target(
        read_cohort_table,
        create_text_writer(
            plain_csv="subject,image,ours,bet,bet_failed\ns1,a.nii,a.nii,a.nii,no\ns2,a.nii,a.nii,,yes\n",
            moved_tsv="Subject\timage\tmoving\tm\tm_transform\tage\n1\ta.nii\ta.nii\ta.nii\ta.nii\t7\n",
        ),
        2,
    ),
    "training tables": Target(
        find_training_pairs,
        create_text_writer(pairs_csv="subject,ultrasound,mri,contrast\n1,a.nii,a.nii,T2\n"),
        0.5,
    ),
    "BIDS filters": Target(
        read_bids_filters,
        create_text_writer(
            filter_json='{"t1w": {"acquisition": ["a", null], "run": 1}, "flair": {"ce": "*"}}'
        ),
        0.25,
    ),
    "BIDS ages": Target(
        # `read_age` logs a refusal, so the fuzzer calls the parser that raises it.
        lambda path: _read_bids_age(path.parent / "sub-1/anat/sub-1_T1w.nii"),
        create_text_writer(
            participants_tsv="participant_id\tsex\tage\nsub-1\tF\t34.5\nsub-2\tM\t89+\n",
            participants_json='{"age": {"Description": "At the scan", "Units": "months"}}',
        ),
        0.25,
    ),
    "ranks": Target(
        read_ranks,
        create_text_writer(
            ranks_json=json.dumps(
                {"format": "bregma-ranks", "format_version": 1, "cases": [{"a": 1, "b": 2}]}
            )
        ),
        0.5,
    ),
    "NIfTI": Target(read_image_corners, write_nifti_seeds, 1.5, is_text=False, header_bytes=560),
    "NIfTI fields": Target(
        read_mapped_corners,
        create_transform_writer(Warp(np.zeros((*GRID.shape, 3)), GRID, POSE), "f.nii"),
        1,
        is_text=False,
        header_bytes=400,
    ),
    "MGH": Target(
        read_image_corners, create_image_writer("i.mgh"), 0.5, is_text=False, header_bytes=96
    ),
    "MINC": Target(read_image_corners, create_image_writer("i.mnc"), 1, is_text=False),
    "NRRD and MetaImage": Target(
        read_image_corners, create_image_writer("i.nrrd", "i.mha"), 1, header_bytes=640
    ),
    "GIFTI": Target(bregma.read_mesh, create_surface_writer("lh.gii"), 0.5),
    "FreeSurfer surfaces": Target(
        bregma.read_mesh, create_surface_writer("lh.white"), 0.5, is_text=False
    ),
    "annotations": Target(
        read_surface_labels,
        lambda directory: write_surface_label_seeds(directory)[:1],
        0.5,
        is_text=False,
    ),
    "GIFTI labels": Target(
        read_surface_labels, lambda directory: write_surface_label_seeds(directory)[1:], 0.5
    ),
    "OpenIGTLink": Target(read_message, write_igtl_seeds, 1, is_text=False, header_bytes=130),
    "sub-volumes": Target(read_message, write_sub_volumes, 0.5, is_text=False),
    "DICOM echoes": Target(
        lambda path: read_image_corners(f"{path.parent}@1000e1"),
        write_dicom_echoes,
        2,
        is_text=False,
    ),
    "DICOM": Target(
        lambda path: read_image_corners(path.parent), write_dicom_seeds, 2, is_text=False
    ),
    "compressed DICOM": Target(
        lambda path: read_image_corners(path.parent),
        write_compressed_dicom_seeds,
        2,
        is_text=False,
        header_bytes=-200,
    ),
    "checkpoints": Target(read_weights, write_checkpoint_seeds, 0.5, is_text=False),
    "norms": Target(bregma.read_norms, write_norms_seeds, 0.5, is_text=False),
    "classifiers": Target(bregma.read_classifier, write_classifier_seeds, 0.5, is_text=False),
    "weights": Target(read_weights, write_weights_seeds, 0.5, is_text=False),
}


class CpuTimeout(BaseException):
    """A case exceeded its CPU time. Readers would convert an Exception into a refusal."""


def run_case(target: Target, path: Path) -> str:
    """Return `read`, `refused`, or the description of a fault."""

    def raise_timeout(*_):
        raise CpuTimeout

    def get_peak_megabytes():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / (1e6 if sys.platform == "darwin" else 1e3)

    initial_megabytes, handler = get_peak_megabytes(), signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = target.read(path)
        is_finite = not isinstance(result, np.ndarray) or np.isfinite(result).all()
        outcome = "read" if is_finite else "a result that isn't finite"
    except InputError as error:
        is_clear = str(error).startswith(str(path.parent)) and len(str(error)) < 2000
        outcome = "refused" if is_clear else f"unclear: {error}"
    except (Exception, CpuTimeout) as error:
        outcome = repr(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    return (
        outcome if get_peak_megabytes() - initial_megabytes < MAX_MEGABYTES else "a huge allocation"
    )


def generate_cases(target: Target, directory: Path, seed: int):
    """Yield outcomes indefinitely, each with its file, which stays mutated until the next."""
    originals = [(path, path.read_bytes()) for path in target.write_seeds(directory)]
    for path, _ in originals:
        target.read(path)  # a seed that is refused would test nothing
    rng = random.Random(seed)
    while True:
        path, original = rng.choice(originals)
        replace_file(path, mutate_bytes(original, target, rng))
        yield run_case(target, path), path
        replace_file(path, original)


def replace_file(path: Path, contents: bytes):
    path.unlink()  # a file that is overwritten waits for the disk
    path.write_bytes(contents)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, help="CPU seconds for all targets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path("faults"), help="where faults are saved")
    options = parser.parse_args()
    faulthandler.enable()
    logging.disable()
    targets = {name: TARGETS[name] for name in options.targets or TARGETS}
    seconds_per_weight = options.seconds / sum(target.time_weight for target in targets.values())
    fault_counter = count(1)
    print("| Reader | CPU s | Read | Refused | Faults |\n|---|---|---|---|---|")
    for name, target in targets.items():
        outcome_counts, start_time = Counter(), None
        with tempfile.TemporaryDirectory(prefix="bregma-fuzz-") as directory:
            for outcome, path in generate_cases(target, Path(directory), options.seed):
                start_time = start_time or time.process_time()  # after imports and seed files
                faulthandler.dump_traceback_later(30, exit=True)  # native code ignores signals
                outcome_counts[outcome if outcome in ("read", "refused") else "fault"] += 1
                if outcome not in ("read", "refused") and outcome_counts["fault"] <= 5:
                    options.keep.mkdir(parents=True, exist_ok=True)
                    saved_path = options.keep / f"{next(fault_counter)}-{path.name}"
                    saved_path.write_bytes(path.read_bytes())
                    print(f"{saved_path}: {outcome[:200]}", file=sys.stderr)
                if (
                    seconds := time.process_time() - start_time
                ) > seconds_per_weight * target.time_weight:
                    break
        counts = " | ".join(f"{outcome_counts[kind]:,}" for kind in ("read", "refused", "fault"))
        print(f"| {name} | {seconds:.0f} | {counts} |", flush=True)
    sys.exit(next(fault_counter) > 1)


if __name__ == "__main__":
    main()
