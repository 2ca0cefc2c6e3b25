"""Ultrasound-to-MRI synthesis: networks, training, inference and evaluation."""
