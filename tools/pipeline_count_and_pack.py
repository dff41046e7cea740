"""`paddle-embodied pack`, as a script."""

import sys

from paddle_embodied.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["pack", *sys.argv[1:]]))
