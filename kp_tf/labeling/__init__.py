"""Runs trained models on labeled data: label checks, crop boxes and pseudo-labels."""
