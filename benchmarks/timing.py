"""Seconds and peak memory of every command and public function, cold and warm, at four sizes.

python benchmarks/timing.py                       everything, most important first, for 19 minutes
python benchmarks/timing.py --missing             what an earlier run left out
python benchmarks/timing.py mask qc --sizes 10x   some rows
python benchmarks/timing.py --minutes 0           only print the tables

A command is a whole process with its report. Its function is timed within that same process, so a
function's time is that of its first call. "Cold" is at 1 mm with an empty compile cache.
"""

import argparse
import json
import shutil
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import bregma
from bregma.cli.main import COMMANDS
from harness import WORK_DIRECTORY, print_markdown_table, time_bregma, time_process
from timing_inputs import SPACINGS_MM, create_grid, prepare_inputs

RESULTS_PATH = WORK_DIRECTORY / "timing/results.json"
COLUMNS = ("cold", *SPACINGS_MM)
_MAX_REPEAT_SECONDS = 25


class Row(NamedTuple):
    """A timed command. `arguments` are relative to the input directory; a `cohort` has one size."""

    title: str
    arguments: str
    function: str = ""
    columns: tuple[str, ...] = COLUMNS
    cohort: str = ""


_PAIR, _ONE_SIZE = "flair.nii.gz t1.nii.gz -o OUT", ("cold", "1mm")
_CONTROLS = " ".join(f"control{number}/t1.nii.gz" for number in range(1, 6))
ROWS = {
    "help": Row("--help", "--help", columns=("1mm",), cohort="Nothing"),
    "rigid": Row("register", f"register {_PAIR}", "register_scans"),
    "affine": Row("register --model affine", f"register {_PAIR} --model affine", "register_scans"),
    "deformable": Row(
        "register --model deformable", f"register {_PAIR} --model deformable", "register_scans"
    ),
    "mask": Row("mask", "mask t1.nii.gz flair.nii.gz -o OUT", "transfer_mask"),
    "normalise": Row("normalise", "normalise t1.nii.gz -o OUT", "normalise_scan"),
    "longitudinal": Row(
        "longitudinal", "longitudinal t1.nii.gz rescan.nii.gz -o OUT", "compare_visits"
    ),
    "shift": Row(
        "intraop --no-synthesis",
        "intraop t1.nii.gz sweep.nii.gz -o OUT --no-synthesis",
        "correct_brain_shift",
    ),
    "check": Row("check", "check flair.nii.gz t1.nii.gz transform.mat -o OUT", "check_transform"),
    "apply": Row(
        "apply",
        "apply transform.mat t1.nii.gz --like flair.nii.gz -o OUT/moved.nii.gz",
        "apply_transform",
    ),
    "convert": Row("convert", "convert dicom -o OUT/t1.nii.gz"),
    "qc": Row("qc", "qc t1.nii.gz brain.nii.gz turned.nii.gz -o OUT", "inspect_masks"),
    "export": Row("export", "export t1.nii.gz --like dicom -o OUT"),
    "send": Row("send", "send t1.nii.gz --port PORT"),
    "files": Row("", ". OUT", "files"),
    "cortex": Row("cortex", "cortex stripped.nii.gz -o OUT", "reconstruct_cortex"),
    "fcd": Row("fcd", "fcd stripped.nii.gz -o OUT", "detect_dysplasia"),
    "synthesis": Row("intraop", "intraop t1.nii.gz sweep.nii.gz -o OUT", "synthesise_mri"),
    "cortical": Row(
        "register --model cortical",
        "register stripped.nii.gz ../cohort/control1/t1.nii.gz --model cortical -o OUT",
        "register_cortices",
    ),
    "bids": Row("bids", "bids bids OUT participant", "", _ONE_SIZE, "`mask` of 2 subjects at 2 mm"),
    "evaluate": Row(
        "evaluate", "evaluate masks.csv -o OUT", "", _ONE_SIZE, "10 subjects with 2 masks at 2 mm"
    ),
    "train": Row(
        "train",
        "train --simulate control1 --sweeps 1 --steps 20 --validation 0 -o OUT/w.safetensors",
        "",
        _ONE_SIZE,
        "One simulated sweep, 20 steps",
    ),
    "norms": Row(
        "norms",
        f"norms {_CONTROLS} --workers 2 -o OUT/norms.npz",
        "",
        ("1mm",),
        "5 stripped T1s at 1 mm, 2 workers",
    ),
    "warmup": Row("warmup", "warmup", "", ("cold",), "Every kernel"),
    "demo": Row("demo", "demo -o OUT", "", ("1mm",), "All three workflows"),
}
# These work at 1 mm whatever they are given, so their other sizes come last.
_SLOW_ROWS = ("cortex", "fcd", "synthesis", "cortical", "normalise", "longitudinal")


def sort_by_priority(cells):
    """Sort (row, column) cells so that a run that times out omits the least important ones."""

    def get_priority(cell):
        name, column = cell
        if column in _ONE_SIZE:
            return 0
        if name not in _SLOW_ROWS:
            return {"2mm": 1, "10x": 1, "0.5mm": 2}[column]
        return 1 if cell == ("cortex", "10x") else {"10x": 3, "2mm": 4, "0.5mm": 5}[column]

    return sorted(cells, key=get_priority)


def start_sink():
    """Start a loopback server that discards what `send` sends, and return its port."""
    server = socket.create_server(("127.0.0.1", 0))

    def discard_connections():
        while True:
            with server.accept()[0] as connection:
                while connection.recv(1 << 20):
                    pass

    threading.Thread(target=discard_connections, daemon=True).start()
    return server.getsockname()[1]


def measure_cell(name, column, port, deadline):
    """Time one process. A cold run has an empty cache, and a warm one the package's."""
    row, variables = ROWS[name], []
    prepare_inputs("cohort")
    inputs = prepare_inputs("cohort" if row.cohort else column.replace("cold", "1mm"))
    if column == "cold":
        cache = WORK_DIRECTORY.absolute() / "timing/cache"
        shutil.rmtree(cache, ignore_errors=True)
        cache.mkdir(parents=True)
        variables.append(f"NUMBA_CACHE_DIR={cache}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        record, output_directory, start_time = (
            Path(temporary_directory, "record.json"),
            Path(temporary_directory, "out"),
            time.time(),
        )
        arguments = [
            argument.replace("PORT", str(port)).replace("OUT", str(output_directory))
            for argument in row.arguments.split()
        ]
        probe = [Path(__file__).with_name("timing_probe.py").absolute(), record, row.function]
        program = [sys.executable, *(probe if row.function else ["-m", "bregma"])]
        timeout_command = ["timeout", f"{max(deadline - time.monotonic(), 1):.0f}"]
        run = time_process(
            "env",
            "-C",
            inputs,
            *variables,
            *timeout_command,
            *program,
            *arguments,
            success_codes=(0, 3),
        )
        function_results = json.loads(record.read_text()) if record.exists() else {}
        summary = (
            json.loads(path.read_text())
            if (path := output_directory / "summary.json").exists()
            else {}
        )
    compiled = column != "cold" and any(
        f.stat().st_mtime > start_time for f in Path(bregma.__file__).parent.rglob("*.nbc")
    )
    if compiled and run.seconds < _MAX_REPEAT_SECONDS:
        return measure_cell(name, column, port, deadline)
    remark = "compiled" if compiled else "`fail`" if summary.get("verdict") == "fail" else ""
    return run._asdict() | {
        "remark": remark,
        "functions": function_results,
        "stages": summary.get("timings"),
    }


def format_cell(result, remark=""):
    if not result:
        return ""
    if "error" in result:
        return "error"
    seconds, remark = result["seconds"], remark or result.get("remark")
    decimals = 2 if seconds < 1 else 1 if seconds < 10 else 0
    text = f"{seconds:.{decimals}f} ({result['megabytes'] / 1000:.1f})"
    return f"{text}, {remark}" if remark else text


def print_tables(results):
    def get_row_results(name):
        return [results.get(f"{name} {column}", {}) for column in COLUMNS]

    def generate_function_rows(name, row):
        for function in dict.fromkeys(
            f for run in get_row_results(name) for f in run.get("functions", ())
        ):
            model = row.title.partition("--model ")[2] if function == "register_scans" else ""
            cells = (
                format_cell(run.get("functions", {}).get(function), run.get("remark"))
                for run in get_row_results(name)
            )
            yield f"`{function}`{model and ', '}{model}", *cells

    sizes = [
        f"{mm:g} mm, {create_grid(size).size / 1e6:.0f} M voxels"
        for size, mm in SPACINGS_MM.items()
    ]
    print("\nSeconds, and in brackets the process's peak memory in GB.")
    scans = [(name, row) for name, row in ROWS.items() if row.title and not row.cohort]
    print_markdown_table(
        ("Command", "Cold, 1 mm", *sizes),
        ((f"`{row.title}`", *map(format_cell, get_row_results(name))) for name, row in scans),
    )
    print_markdown_table(
        ("Command", "On", "Cold", "Warm"),
        (
            (
                f"`{row.title}`",
                row.cohort,
                *(format_cell(results.get(f"{name} {c}")) for c in _ONE_SIZE),
            )
            for name, row in ROWS.items()
            if row.cohort
        ),
    )
    print_markdown_table(
        ("Function", "Cold, 1 mm", *sizes),
        (line for name, row in ROWS.items() for line in generate_function_rows(name, row)),
    )
    timed_names = {row.title.partition(" ")[0] for row in ROWS.values()}
    timed_names.update(f for run in results.values() for f in run.get("functions", ()))
    if untimed_names := [
        n for n in (*COMMANDS, *bregma.__all__) if n.islower() and n not in timed_names
    ]:
        print(f"\nNot timed: {', '.join(untimed_names)}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=" ".join(ROWS))
    parser.add_argument("--sizes", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--missing", action="store_true", help="keep what has been measured")
    parser.add_argument("--minutes", type=float, default=19, help="stop after this long")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {' '.join(unknown)}")
    time_bregma("warmup")
    deadline, port = time.monotonic() + 60 * options.minutes, start_sink()
    results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    pending_cells = [
        (name, column)
        for name in options.rows or ROWS
        for column in ROWS[name].columns
        if column in options.sizes
        and not (options.missing and "seconds" in results.get(f"{name} {column}", {}))
    ]
    for finished_count, (name, column) in enumerate(sort_by_priority(pending_cells)):
        try:
            result = (
                measure_cell(name, column, port, deadline) if time.monotonic() < deadline else {}
            )
        except SystemExit as failure:
            result = {"error": str(failure)[-500:]}
        if "seconds" not in result and time.monotonic() >= deadline:
            print(
                f"Out of time, with {len(pending_cells) - finished_count} runs left. "
                "Resume with --missing."
            )
            break
        results[f"{name} {column}"] = result
        RESULTS_PATH.write_text(json.dumps(results, indent=1))
        details = result.get("error") or f"{result['cpu_seconds']:.1f} CPU s"
        print(f"{name} {column}: {format_cell(result)}; {details}", flush=True)
    print_tables(results)


if __name__ == "__main__":
    main()
