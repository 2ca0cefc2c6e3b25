"""File formats, one module per format. Conventions other than RAS mm exist only here."""
