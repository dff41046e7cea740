"""`paddle-embodied train`, as a script for `python -m paddle.distributed.launch`."""

import sys

from paddle_embodied.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
