"""A short, seeded run of tools/fuzz.py."""

from collections import Counter
from itertools import islice

import pytest

import fuzz


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_reader_accepts_or_refuses_mutated_file(name, tmp_path, monkeypatch):
    monkeypatch.setattr(fuzz, "MAX_CPU_SECONDS", 60)
    cases = islice(fuzz.generate_cases(fuzz.TARGETS[name], tmp_path, seed=1), 50)
    outcomes = Counter(outcome for outcome, _ in cases)
    assert outcomes["refused"]
    assert set(outcomes) <= {"read", "refused"}
