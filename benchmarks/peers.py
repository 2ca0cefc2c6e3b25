"""One peer's rigid registration as a whole process: peers.py TOOL FIXED MOVING DIRECTORY

It runs in the peers' own environment, and writes peer.txt (a RAS matrix) or peer.mat (ITK's).
"""

import shutil
import sys


def run_greedy(fixed, moving, output_directory, search=""):
    from picsl_greedy import Greedy3D

    tool, matrix = Greedy3D(), f"{output_directory}/peer.txt"
    start = f"-ia-image-centers {search}"
    tool.execute(f"-i {fixed} {moving} -a -dof 6 -m NMI -n 100x50x10 {start} -V 0 -o {matrix}")
    tool.execute(f"-rf {fixed} -rm {moving} {output_directory}/peer.nii.gz -r {matrix} -V 0")


def run_greedy_search(fixed, moving, output_directory):
    run_greedy(fixed, moving, output_directory, "-search 1000 any 10")


def run_elastix(fixed, moving, output_directory):
    import itk
    import numpy as np

    settings = itk.ParameterObject.New()
    rigid = settings.GetDefaultParameterMap("rigid")
    rigid["AutomaticTransformInitialization"] = ["true"]
    settings.AddParameterMap(rigid)
    images = [itk.imread(path, itk.F) for path in (fixed, moving)]
    result, result_parameters = itk.elastix_registration_method(*images, parameter_object=settings)
    itk.imwrite(result, f"{output_directory}/peer.nii.gz")
    values = result_parameters.GetParameterMap(0)
    euler = itk.Euler3DTransform[itk.D].New()
    euler.SetCenter([float(value) for value in values["CenterOfRotationPoint"]])
    numbers = [float(value) for value in values["TransformParameters"]]
    euler.SetRotation(*numbers[:3])
    euler.SetTranslation(numbers[3:])
    matrix, lps = np.eye(4), np.diag([-1, -1, 1, 1])
    matrix[:3, :3], matrix[:3, 3] = itk.array_from_matrix(euler.GetMatrix()), euler.GetOffset()
    np.savetxt(f"{output_directory}/peer.txt", lps @ matrix @ lps)


def run_ants(fixed, moving, output_directory):
    import ants

    result = ants.registration(ants.image_read(fixed), ants.image_read(moving), "Rigid")
    ants.image_write(result["warpedmovout"], f"{output_directory}/peer.nii.gz")
    shutil.move(result["fwdtransforms"][0], f"{output_directory}/peer.mat")


if __name__ == "__main__":
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
