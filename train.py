"""python train.py --config FILE [--data PATH] [--out DIR] [--set KEY=VALUE]..."""

import sys

from kp_tf.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
