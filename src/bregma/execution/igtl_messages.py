"""Encode exported images and their verdict as OpenIGTLink messages."""

from collections.abc import Sequence

from bregma.execution.export_policy import ExportImage
from bregma.io import igtl


def encode_verdict(status: str, reasons: Sequence[str]) -> bytes:
    """Encode a STRING message with the status and then one reason per line."""
    return igtl.encode_text_message("\n".join([status, *reasons]), "verdict")


def encode_export_image(item: ExportImage) -> bytes:
    """Encode an IMAGE message, named by `get_device_name`."""
    return igtl.encode_image_message(item.volume, get_device_name(item))


def get_device_name(item: ExportImage) -> str:
    """Return a name of at most 20 bytes that starts with the warnings, or else with `bregma`.

    3D Slicer overwrites any volume that has the name of an incoming image, hence the prefix.
    """
    marks = {
        "FAILED": item.status == "fail",
        "REVIEW": item.status == "review",
        "SYNTHETIC": item.is_synthetic,
    }
    prefixes = [mark for mark, applies in marks.items() if applies] or ["bregma"]
    return igtl.truncate_name(
        "_".join([*prefixes, *item.title.removeprefix("navigation ").split()])
    )
