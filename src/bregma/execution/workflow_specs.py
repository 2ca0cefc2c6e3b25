"""The table of workflows, from which exports, patient checks and BIDS runs are configured.

A new workflow needs its modules in workflows/, commands/ and cli/, and one entry here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bregma.io.summary import Summary
from bregma.preprocessing.template import MNI_SPACE


@dataclass(frozen=True)
class BidsSpec:
    """How `bregma bids` runs a workflow, once for each scan of its first reference input.

    Attributes:
        derivatives: The end of the BIDS name of each output file that is published.
        outline: The label image that is outlined in the thumbnail.
        get_values: Selects the columns of group.tsv from the summary's measures.
        get_label_names: Returns the names of labels 1, 2, ... of a dseg file, from the measures.
        optional_inputs: The further input files that the command accepts.
        options: The parameters that the command receives besides its inputs.
        requires_second_scan: Whether a session without the second scan is an error.
        visit_derivatives: As `derivatives`, for the files in each visit's directory. If there are
            any, the workflow runs once for all of a subject's sessions.
    """

    derivatives: Mapping[str, str]
    outline: str
    get_values: Callable[[Summary], Mapping[str, object]]
    get_label_names: Callable[[Summary], list[str]] = field(default=lambda measures: [])
    optional_inputs: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    requires_second_scan: bool = False
    visit_derivatives: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkflowSpec:
    """What the shared code needs to know about one workflow. Inputs are named by role.

    Attributes:
        reference_inputs: The inputs under whose DICOM series an export can be filed, in order of
            preference. The primary output is in the space of the first.
        primary_output: The image that is exported by default, if there is one.
        is_label_output: Whether the primary output is a label map.
        synthetic_outputs: The synthetic images that are exported on request.
        second_scan: The other head scan that contributes to the primary output.
        requires_same_patient: Returns, from a run's settings, whether all inputs must be of one
            patient.
        bids: How the workflow runs on a BIDS dataset, if it can.
    """

    reference_inputs: tuple[str, ...]
    primary_output: str | None = None
    is_label_output: bool = False
    synthetic_outputs: tuple[str, ...] = ()
    second_scan: str | None = None
    requires_same_patient: Callable[[Mapping[str, object]], bool] = field(
        default=lambda settings: True
    )
    bids: BidsSpec | None = None


def _get_cortex_values(measures: Summary) -> dict[str, object]:
    return dict(measures.get("volumes", {})) | {
        f"{side}_{name}": value
        for side in ("left", "right")
        for name, value in measures.get(side, {}).items()
    }


def _get_cluster_names(measures: Summary) -> list[str]:
    return [
        f"Cluster {cluster['rank']} ({cluster['side']} {cluster['lobe']})"
        for cluster in measures["clusters"]
        if cluster["marked"]
    ]


_SURFACE_FILES = ("white.surf.gii", "pial.surf.gii", "sphere.surf.gii", "thickness.shape.gii")

WORKFLOW_SPECS = {
    "register": WorkflowSpec(
        reference_inputs=("fixed",),
        primary_output="registered.nii.gz",
        second_scan="moving",
        # The other models also serve for registration between subjects.
        requires_same_patient=lambda settings: settings.get("model") == "rigid",
    ),
    "normalise": WorkflowSpec(
        reference_inputs=("t1",),  # It has no primary output: none lies in a DICOM series' space.
        requires_same_patient=lambda settings: False,  # A template may be another person's scan.
        bids=BidsSpec(
            derivatives={
                "registered.nii.gz": f"space-{MNI_SPACE}_T1w.nii.gz",
                "transform.nii.gz": f"from-T1w_to-{MNI_SPACE}_mode-image_xfm.nii.gz",
                "inverse.nii.gz": f"from-{MNI_SPACE}_to-T1w_mode-image_xfm.nii.gz",
            },
            outline="mask.nii.gz",
            get_values=lambda measures: measures["evidence"] | measures["deformation"],
        ),
    ),
    "mask": WorkflowSpec(
        reference_inputs=("flair",),
        primary_output="mask.nii.gz",
        is_label_output=True,
        second_scan="t1",
        bids=BidsSpec(
            derivatives={
                "mask.nii.gz": "space-FLAIR_desc-brain_mask.nii.gz",
                "transform.mat": "from-T1w_to-FLAIR_mode-image_xfm.mat",
            },
            outline="mask.nii.gz",
            get_values=lambda measures: measures["mask"],
            optional_inputs=("t1_mask",),
            options=("dilation",),
            requires_second_scan=True,
        ),
    ),
    "cortex": WorkflowSpec(
        reference_inputs=("t1",),
        requires_same_patient=lambda settings: False,  # It reads only one scan.
        bids=BidsSpec(
            derivatives={
                "mask.nii.gz": "desc-brain_mask.nii.gz",
                "grey.nii.gz": "label-GM_probseg.nii.gz",
                "white.nii.gz": "label-WM_probseg.nii.gz",
                "csf.nii.gz": "label-CSF_probseg.nii.gz",
                **{f"lh.{name}": f"hemi-L_{name}" for name in _SURFACE_FILES},
                **{f"rh.{name}": f"hemi-R_{name}" for name in _SURFACE_FILES},
            },
            outline="white.nii.gz",
            get_values=_get_cortex_values,
        ),
    ),
    "fcd": WorkflowSpec(
        reference_inputs=("t1",),
        primary_output="clusters.nii.gz",
        is_label_output=True,
        second_scan="flair",
        bids=BidsSpec(
            derivatives={
                "clusters.nii.gz": "desc-fcd_dseg.nii.gz",
                "clusters.tsv": "desc-fcd_clusters.tsv",
            },
            outline="clusters.nii.gz",
            get_values=lambda measures: {"marked_clusters": measures["marked"]},
            get_label_names=_get_cluster_names,
            optional_inputs=("norms",),
            options=("age",),
        ),
    ),
    "longitudinal": WorkflowSpec(
        reference_inputs=("t1_1",),
        bids=BidsSpec(
            derivatives={
                "template.nii.gz": "space-individual_desc-template_T1w.nii.gz",
                "mask.nii.gz": "space-individual_desc-brain_mask.nii.gz",
                "compared_mask.nii.gz": "space-individual_desc-compared_mask.nii.gz",
                "volumes.tsv": "desc-longitudinal_volumes.tsv",
            },
            visit_derivatives={
                f"{contrast}{ending}": pattern.format(suffix)
                for contrast, suffix in (("t1", "T1w"), ("flair", "FLAIR"))
                for ending, pattern in (
                    (".nii.gz", "space-individual_desc-registered_{}.nii.gz"),
                    ("_difference.nii.gz", "space-individual_desc-difference_{}.nii.gz"),
                    ("_transform.mat", "from-{}_to-individual_mode-image_xfm.mat"),
                )
            },
            outline="compared_mask.nii.gz",
            get_values=lambda measures: measures["visits"][-1],
        ),
    ),
    "intraop": WorkflowSpec(
        reference_inputs=("ultrasound", "mri"),
        primary_output="navigation/mri.nii.gz",
        synthetic_outputs=("navigation/simri.nii.gz", "navigation/updated.nii.gz"),
    ),
}
