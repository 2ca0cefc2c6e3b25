"""The processes that timing.py measures. Each writes its functions' seconds and peak MB as JSON.

timing_probe.py RECORD FUNCTION ARGUMENT ...    a command, and the function that it calls
timing_probe.py RECORD files INPUTS OUT         the functions that have no command of their own
"""

import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path

import bregma
from bregma.cli.startup import configure_process, load_engine

MEASUREMENTS = {}


def instrument_function(name, function):
    def call_timed(*arguments, **options):
        start_time = time.perf_counter()
        result = function(*arguments, **options)
        seconds = time.perf_counter() - start_time
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        MEASUREMENTS[name] = {"seconds": seconds, "megabytes": int(peak[1]) / 1000}
        return result

    return call_timed


def run_command(function, *arguments):
    from bregma.cli.main import app

    if function in bregma.__all__:
        load_engine()
        module = import_module(getattr(bregma, function).__module__.replace(".api.", ".workflows."))
        original = getattr(module, function)
        # The commands have imported the function by now, so each of their names is replaced.
        for name, importer in list(sys.modules.items()):
            if name.startswith("bregma.") and vars(importer).get(function) is original:
                setattr(importer, function, instrument_function(function, original))
    app(arguments, prog_name="bregma")


def run_file_functions(input_directory, output_directory):
    def time_function(name, *arguments, function=None, **options):
        function = function or getattr(bregma, name)
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak memory.
        return instrument_function(name, function)(*arguments, **options)

    time_function("read_norms")
    points = time_function("read_points", input_directory / "points.csv")
    time_function("write_points", points, output_directory / "points.csv")
    time_function("read_landmark_pairs", input_directory / "pairs.tag")
    time_function(
        "write_mesh",
        time_function("read_mesh", input_directory / "brain.surf.gii"),
        output_directory / "brain.surf.gii",
    )
    scan = time_function("read_image", input_directory / "t1.nii.gz")
    time_function("write_image", scan, output_directory / "t1.nii.gz")
    labels = time_function("read_labels", input_directory / "brain.nii.gz")
    field = time_function("read_transform", input_directory / "field.nii.gz")
    time_function("write_transform", field, output_directory / "field.nii.gz")
    time_function("resample", scan, field, onto=scan.grid)
    time_function("resample_labels", labels, field, onto=scan.grid)
    time_function("Warp.inverse().to_warp", field.grid, function=field.inverse().to_warp)


if __name__ == "__main__":
    record, function, *arguments = sys.argv[1:]
    try:
        with configure_process():
            run_file_functions(*map(Path, arguments)) if function == "files" else run_command(
                function, *arguments
            )
    finally:
        Path(record).write_text(json.dumps(MEASUREMENTS))
