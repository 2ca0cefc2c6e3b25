"""One module per command, each of which reads input files and writes a result."""
