# The public names.
from .cortex.atlas_file import read_atlas as read_atlas
from .cortex.freesurfer_subject import write_freesurfer_subject as write_freesurfer_subject
from .errors import InputError as InputError
from .fcd.norms_file import read_norms as read_norms
from .geometry import Affine as Affine
from .geometry import Grid as Grid
from .geometry import Mesh as Mesh
from .geometry import Points as Points
from .geometry import Transform as Transform
from .geometry import Volume as Volume
from .geometry import Warp as Warp
from .geometry import resample as resample
from .geometry import resample_labels as resample_labels
from .io.images import read_image as read_image
from .io.images import read_labels as read_labels
from .io.images import write_image as write_image
from .io.meshes import read_mesh as read_mesh
from .io.meshes import write_mesh as write_mesh
from .io.points import read_landmark_pairs as read_landmark_pairs
from .io.points import read_points as read_points
from .io.points import write_points as write_points
from .io.transforms import read_transform as read_transform
from .io.transforms import write_transform as write_transform
from .provenance import Provenance as Provenance
from .verdict import Verdict as Verdict
from .workflows.apply import apply_transform as apply_transform
from .workflows.check import check_transform as check_transform
from .workflows.cortex import reconstruct_cortex as reconstruct_cortex
from .workflows.cortical import register_cortices as register_cortices
from .workflows.fcd import detect_dysplasia as detect_dysplasia
from .workflows.intraop import correct_brain_shift as correct_brain_shift
from .workflows.mask import transfer_mask as transfer_mask
from .workflows.qc import inspect_masks as inspect_masks
from .workflows.register import register_scans as register_scans
from .workflows.synthesis import synthesise_mri as synthesise_mri

__version__: str
