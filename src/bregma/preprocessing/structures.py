"""The structures that the segmentation labels, with FreeSurfer's names and label numbers."""

from enum import IntEnum


class Structure(IntEnum):
    """A class of the segmentation, on either side. `EXTERIOR` is CSF, dura, vessels and air."""

    EXTERIOR = 0
    CEREBRAL_CORTEX = 1
    CEREBRAL_WHITE_MATTER = 2
    LATERAL_VENTRICLE = 3
    INFERIOR_LATERAL_VENTRICLE = 4
    THIRD_VENTRICLE = 5
    FOURTH_VENTRICLE = 6
    THALAMUS = 7
    CAUDATE = 8
    PUTAMEN = 9
    PALLIDUM = 10
    ACCUMBENS = 11
    VENTRAL_DIENCEPHALON = 12
    HIPPOCAMPUS = 13
    AMYGDALA = 14
    BRAINSTEM = 15
    CEREBELLAR_WHITE_MATTER = 16
    CEREBELLAR_CORTEX = 17


FIRST_SUBCORTICAL = Structure.LATERAL_VENTRICLE
DEEP_GREY = (
    Structure.THALAMUS,
    Structure.CAUDATE,
    Structure.PUTAMEN,
    Structure.PALLIDUM,
    Structure.ACCUMBENS,
    Structure.HIPPOCAMPUS,
    Structure.AMYGDALA,
)

# FreeSurfer's name, and its label numbers for the left and the right side.
FREESURFER_LABELS = {
    Structure.CEREBRAL_CORTEX: ("Cerebral-Cortex", 3, 42),
    Structure.CEREBRAL_WHITE_MATTER: ("Cerebral-White-Matter", 2, 41),
    Structure.LATERAL_VENTRICLE: ("Lateral-Ventricle", 4, 43),
    Structure.INFERIOR_LATERAL_VENTRICLE: ("Inf-Lat-Vent", 5, 44),
    Structure.THIRD_VENTRICLE: ("3rd-Ventricle", 14, 14),
    Structure.FOURTH_VENTRICLE: ("4th-Ventricle", 15, 15),
    Structure.THALAMUS: ("Thalamus", 10, 49),
    Structure.CAUDATE: ("Caudate", 11, 50),
    Structure.PUTAMEN: ("Putamen", 12, 51),
    Structure.PALLIDUM: ("Pallidum", 13, 52),
    Structure.ACCUMBENS: ("Accumbens-area", 26, 58),
    Structure.VENTRAL_DIENCEPHALON: ("VentralDC", 28, 60),
    Structure.HIPPOCAMPUS: ("Hippocampus", 17, 53),
    Structure.AMYGDALA: ("Amygdala", 18, 54),
    Structure.BRAINSTEM: ("Brain-Stem", 16, 16),
    Structure.CEREBELLAR_WHITE_MATTER: ("Cerebellum-White-Matter", 7, 46),
    Structure.CEREBELLAR_CORTEX: ("Cerebellum-Cortex", 8, 47),
}
