"""Metrics of masks, transforms, images and cohorts."""
