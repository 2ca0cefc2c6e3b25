"""From a raw MRI to a clean, segmented brain in the template's space."""
