"""Wall times of `intraop`: python benchmarks/intraop_timing.py DATA [SECTION ...]

Run it on an idle machine. `ratio` needs NiftyReg's reg_aladin, and takes about two minutes.
"""

import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import bregma
from bregma.io import igtl
from harness import (
    SWEEP_CASES,
    cache_image,
    get_remind_path,
    get_sweep_paths,
    load_remind_head,
    print_markdown_table,
    run_sections,
    time_bregma,
)
from ultrasound import REGISTRATION_ONLY_OPTIONS, run_reg_aladin, simulate_resection

VARIANTS = {
    "--no-synthesis --no-report": REGISTRATION_ONLY_OPTIONS,
    "--no-synthesis": ("--no-synthesis",),
    "Default": (),
}


def measure_ratio(data_directory, temporary_directory):
    """Print the wall and CPU seconds of whole processes, and their ratios to reg_aladin's."""

    def generate_rows():
        for case in SWEEP_CASES:
            paths = get_sweep_paths(data_directory, case)[:2]
            aladin = run_reg_aladin(*paths, temporary_directory)
            yield case, "reg_aladin", aladin.seconds, 1.0, aladin.cpu_seconds, 1.0
            for index, (name, options) in enumerate(VARIANTS.items()):
                output_directory = temporary_directory / f"{case}-{index}"
                run = time_bregma("intraop", *paths, "-o", output_directory, *options)
                wall = run.seconds, run.seconds / aladin.seconds
                yield case, name, *wall, run.cpu_seconds, run.cpu_seconds / aladin.cpu_seconds

    warmup_paths = get_sweep_paths(data_directory, "Case24")[:2]
    time_bregma("intraop", *warmup_paths, "-o", temporary_directory / "warmup")
    print_markdown_table(("Case", "Run", "Seconds", "Ratio", "CPU s", "Ratio"), generate_rows())


def read_cpu_seconds(process):
    """Return the CPU time that `process` has used, or NaN on a system without /proc."""
    if not (path := Path(f"/proc/{process.pid}/stat")).exists():
        return np.nan
    return sum(map(int, path.read_text().rpartition(")")[2].split()[11:13])) / 100


def time_replies(server, port, sweep):
    """Return the wall seconds and the server's CPU seconds until each image has arrived."""
    message, times = igtl.encode_image_message(sweep, "sweep"), {}
    with socket.create_connection(("127.0.0.1", port), 600) as connection:
        start_time, start_cpu_seconds = time.perf_counter(), read_cpu_seconds(server)
        connection.sendall(message)
        connection.shutdown(socket.SHUT_WR)
        while reply := igtl.receive_message(connection):
            if len(reply[1]) > 10_000:  # Verdicts and blank images are smaller.
                name = "MRI" if reply[0]["device_name"].endswith("mri") else "Synthetic"
                seconds = time.perf_counter() - start_time
                times.setdefault(name, []).append(
                    (seconds, read_cpu_seconds(server) - start_cpu_seconds)
                )
    return *times["MRI"][0], *times["Synthetic"][-1]


def measure_listen(data_directory, _):
    """Send a simulated resection twice to a server that holds the real whole-head ReMIND T2."""

    def simulate_ultrasound():
        head = load_remind_head(data_directory, "T2")
        return simulate_resection(*head, 11, bright_fluid=True)[0].ultrasound

    sweep = bregma.read_image(cache_image("remind-T2-sweep", simulate_ultrasound))
    command = [sys.executable, "-m", "bregma", "-q", "intraop"]
    command += [get_remind_path(data_directory, "T2"), "--listen", "--synthetic", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(next(line for line in server.stderr if "Listening" in line).split(":")[-1])
            names = ("First", "Second, with the first as its previous")
            rows = [(name, *time_replies(server, port, sweep)) for name in names]
        finally:
            server.terminate()
    print_markdown_table(("Sweep", "MRI, s", "CPU s", "Synthetic images, s", "CPU s"), rows)


if __name__ == "__main__":
    run_sections(ratio=measure_ratio, listen=measure_listen)
