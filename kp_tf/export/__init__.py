"""Exports to TFLite, SavedModel and ONNX. Each export is verified against its source model."""
