import os
from pathlib import Path
from pkgutil import resolve_name

import pytest

from bregma.geometry import Grid
from bregma.simulation.head import simulate_head
from memoisation import memoise_function
from support import FLAIR_POSE

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
CORTEX_BUILDERS = {"build_simulated_cortex", "build_simulated_patient"}
SLOW_DIRECTORIES = ("commands", "workflows", "synthesis")


def pytest_configure(config):
    if config.getoption("numprocesses"):  # idle OpenMP threads spin, and starve the other workers
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group tests for xdist so that each fixture is built once, and schedule slow groups first."""

    def uses_cortex(item):
        return not CORTEX_BUILDERS.isdisjoint(vars(item.module))

    items.sort(
        key=lambda item: (not uses_cortex(item), item.path.parent.name not in SLOW_DIRECTORIES)
    )
    for item in items:
        group = "cortex" if uses_cortex(item) else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="module", autouse=True)
def memoised_functions(request):
    """Memoise the functions that the module's `memoise` marker names."""
    marker = request.node.get_closest_marker("memoise")
    with pytest.MonkeyPatch.context() as patch:
        for name in marker.args if marker else ():
            patch.setattr(name, memoise_function(resolve_name(name)))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory of real scans, which is not part of the repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the real scans (../shared/data) are not available")
    return SHARED_DATA


@pytest.fixture(scope="session")
def head():
    """A simulated head with a tumour, at 1.5 mm."""
    return simulate_head(spacing=1.5, tumour=True)


@pytest.fixture(scope="session")
def t1(head):
    return head.simulate_mri("t1")


@pytest.fixture(scope="session")
def flair(head):
    """A thick-slice FLAIR, whose points FLAIR_POSE maps to the T1's."""
    return head.simulate_mri(
        "flair", Grid.from_centre((124, 150, 48), (1.5, 1.5, 3.2), (0, -12, 10)), FLAIR_POSE, 1
    )
