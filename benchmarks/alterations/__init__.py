"""Altered real scans with a known error, one module a section of benchmarks/verdicts.py.

Each module has `generate_cases(data_directory)`, which yields `records.Case`s.
"""
