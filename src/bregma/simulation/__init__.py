"""Simulated scans with ground truth, for the demo, the tests and training."""
