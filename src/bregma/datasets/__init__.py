"""The layouts of cohorts and public data sets."""
