"""The config schema, model metadata and the run directory format."""
