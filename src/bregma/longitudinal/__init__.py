"""Comparison of repeated scans of one subject in a within-subject template."""
