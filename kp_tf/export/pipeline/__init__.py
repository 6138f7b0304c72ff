"""Builds one TFLite file from a frame to keypoints. Modules mirror those of `kp_tf.inference`."""
