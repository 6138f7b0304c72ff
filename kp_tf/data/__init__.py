"""From label files to `tf.data` datasets. TensorFlow is imported when a dataset is first built."""

from kp_tf.data.datasets import Datasets, load_datasets

__all__ = ["Datasets", "load_datasets"]
