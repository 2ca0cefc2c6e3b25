"""Intra-operative ultrasound: sweeps, their registration to MRI, brain shift and cavities."""
