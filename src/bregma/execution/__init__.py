"""The code that commands share: run context, output directory, parallel runs and exports."""
