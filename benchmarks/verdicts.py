"""Verdicts on altered real scans: python benchmarks/verdicts.py DATA [SECTION ...] [--by-kind]

Results are cached in benchmarks/.work/alterations, so that a run can resume. After a change to
Bregma, set RECOMPUTE to a regular expression of the keys to compute again, or to "." for all.
"""

import argparse
import importlib
import pkgutil
from collections import defaultdict
from pathlib import Path

import alterations
from harness import print_markdown_table

HEADER = (
    "Cases",
    "Wrong that pass",
    "Over 10 mm off, not failed",
    "Right that pass",
    "Passes within the stated error",
)


def find_sections():
    """Return the modules of `alterations` that generate cases, by name."""
    names = (module.name for module in pkgutil.iter_modules(alterations.__path__))
    modules = {name: importlib.import_module(f"alterations.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "generate_cases")}


def format_count(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}" if flags else "-"


def summarise_cases(cases):
    """Return the cells of one row, in the order of HEADER."""
    return (
        len(cases),
        format_count(case.status == "pass" for case in cases if case.is_right is False),
        format_count(case.status != "fail" for case in cases if case.is_gross),
        format_count(case.status == "pass" for case in cases if case.is_right),
        format_count(
            case.error_mm <= case.stated_error_mm
            for case in cases
            if case.status == "pass" and None not in (case.error_mm, case.stated_error_mm)
        ),
    )


def print_table(cases, by_kind):
    groups, totals = defaultdict(list), defaultdict(list)
    for case in cases:
        split = "left out" if case.is_held_out else "tuned on"
        groups[case.workflow, f"{case.kind} ({split})" if by_kind else split].append(case)
        totals["All", split].append(case)
    rows = [*sorted(groups.items()), *sorted(totals.items())]
    print_markdown_table(
        ("Workflow", "Kinds", *HEADER), ((*key, *summarise_cases(group)) for key, group in rows)
    )


def main():
    sections = find_sections()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(sections)}")
    parser.add_argument("--by-kind", action="store_true", help="one row a kind of alteration")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    selected = (sections[name] for name in options.sections or sections)
    cases = [case for module in selected for case in module.generate_cases(options.data)]
    print_table(cases, options.by_kind)


if __name__ == "__main__":
    main()
