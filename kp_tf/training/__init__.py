"""Trains a config into a run directory, using the public data, model and callback classes."""
