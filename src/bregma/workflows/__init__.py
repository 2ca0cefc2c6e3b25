"""The public workflows, each of which is one function on in-memory objects."""
