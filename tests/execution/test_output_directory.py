import time
from concurrent.futures import ThreadPoolExecutor

from bregma.execution.output_directory import open_output_directory


def test_open_output_directory_serialises_runs_and_leaves_no_lock_file(tmp_path):
    counter = tmp_path / "count.txt"

    def increment_counter(_):
        with open_output_directory(tmp_path) as output:
            count = int(counter.read_text()) if counter.exists() else 0
            time.sleep(0.01)  # Without the lock, another thread would now read the same count.
            output.stage_file("count.txt").write_text(str(count + 1))
            output.commit({"command": "test"})

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(12)))
    assert counter.read_text() == "12"
    assert {path.name for path in tmp_path.iterdir()} == {"count.txt", "summary.json"}
