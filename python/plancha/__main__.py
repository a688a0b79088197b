"""The `plancha` command of a pip install: it hands over to the native program."""

import os
import signal
import sys

from ._native import PREFIX


def main() -> None:
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and exec would pass that on
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / "plancha", ["plancha", *sys.argv[1:]])


if __name__ == "__main__":
    main()
