"""What of a result may reach a navigator or an archive, and under which description."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from bregma.errors import InputError
from bregma.execution.workflow_specs import WORKFLOW_SPECS
from bregma.geometry import Volume
from bregma.io.dicom.marks import STATUS_MARKS, SYNTHETIC_MARK
from bregma.io.files import compute_sha256
from bregma.io.summary import Summary, read_summary
from bregma.provenance import Provenance
from bregma.verdict import Status

NO_VERDICT_REASON = "Nothing has checked how this image was made."
STORED_VERDICT_REASON = "This is the verdict stored in the file; its result gives the reasons."
_SYNTHETIC_STEMS = ("simri", "updated", "overlay", "change", "confidence")
_LABEL_FILE_NAMES = {
    spec.primary_output for spec in WORKFLOW_SPECS.values() if spec.is_label_output
}


@dataclass(frozen=True)
class DicomOptions:
    """How a command treats DICOM.

    `export` adds the main image to the result as a series, and `synthetic` the synthetic images.
    `force` does so even after a `fail`. `ignore_patient_ids` accepts inputs of other patients.
    """

    export: bool = False
    force: bool = False
    ignore_patient_ids: bool = False
    synthetic: bool = False


NO_EXPORT = DicomOptions()


@dataclass(frozen=True)
class ExportImage:
    """An image on its way out, with its name in the result and the verdict on it, if known.

    The provenance of `volume` can make `status` worse and the image synthetic, never the reverse.
    """

    volume: Volume
    name: str
    status: Status | None = None
    declared_synthetic: bool = False

    def __post_init__(self) -> None:
        worst = self.volume.provenance.merge(Provenance(self.status)).status
        object.__setattr__(self, "status", worst)

    @property
    def stem(self) -> str:
        """The file name without directories or suffixes, as in `mri`."""
        return PurePosixPath(self.name).name.partition(".")[0]

    @property
    def title(self) -> str:
        """As in `navigation mri`."""
        return self.name.partition(".")[0].replace("/", " ")

    @property
    def is_synthetic(self) -> bool:
        """Whether a network drew some of it."""
        return (
            self.declared_synthetic
            or self.volume.provenance.synthetic
            or self.stem in _SYNTHETIC_STEMS
        )

    @property
    def is_known_labels(self) -> bool:
        """Whether it is a workflow's mask or clusters."""
        return self.status is not None and self.name in _LABEL_FILE_NAMES

    def format_description(self, title: str | None = None) -> str:
        """Warnings come first, since displays cut a description short."""
        flags = [STATUS_MARKS[self.status]] if self.status in STATUS_MARKS else []
        return " ".join([*[SYNTHETIC_MARK] * self.is_synthetic, *flags, title or self.title])


def get_primary_output(command: str) -> str:
    """Return the name of the image that represents a result of `command`."""
    if not (spec := WORKFLOW_SPECS.get(command)) or spec.primary_output is None:
        raise InputError(f"a result of `{command}` has no main image. Name one of its files")
    return spec.primary_output


def get_default_export_names(command: str, *, synthetic: bool) -> list[str]:
    """Return the files of a result of `command` that are exported if none is named."""
    primary_output = get_primary_output(command)
    return [primary_output, *(WORKFLOW_SPECS[command].synthetic_outputs if synthetic else ())]


def find_parent_result(image: Path) -> tuple[Summary, str] | None:
    """The summary of the result that holds a file, and the file's name in it."""
    image = image.resolve()
    for folder in image.parents[:2]:
        name = image.relative_to(folder).as_posix()
        summary = read_summary(folder)
        if summary and name in summary["files"] and summary["files"][name] == compute_sha256(image):
            return summary, name
    return None


def prepare_export_image(image: Path, volume: Volume, *, force: bool) -> ExportImage:
    """A file with what is known about it. One with the status `fail` is refused unless forced."""
    reasons: list[str] = []
    if origin := find_parent_result(image):
        summary, name = origin
        item = ExportImage(volume, name, summary["verdict"])
        reasons = summary["reasons"] if summary["verdict"] == "fail" else []
    else:
        # A file's name may be a patient's, so only one of Bregma's own names is passed on.
        is_own = image.name.partition(".")[0] in _SYNTHETIC_STEMS or image.name in _LABEL_FILE_NAMES
        item = ExportImage(volume, image.name if is_own else "image")
    if item.status == "fail" and not force:
        cause = " ".join(["the verdict on this image, or on an input of it, is `fail`.", *reasons])
        raise InputError(f"{image}: {cause} Use --force to pass it on all the same")
    return item
