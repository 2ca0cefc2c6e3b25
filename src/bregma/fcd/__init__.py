"""Detection of focal cortical dysplasia: features, norms, scores and clusters."""
