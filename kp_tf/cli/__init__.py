"""The command line. Only this package changes process state, such as signal handlers."""

from kp_tf.cli.app import main

__all__ = ["main"]
