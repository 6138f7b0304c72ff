"""HTML reports of training runs, and the output of `kp-tf inspect`."""
