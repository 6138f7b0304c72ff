"""Detection, landmarks and tracking. TensorFlow is imported only for Keras or SavedModel files."""
