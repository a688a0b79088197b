"""Runs a program on a pseudo-terminal, as a person would."""

import contextlib
import os
import pty
import re
import select
import subprocess
import termios


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self.descriptor, self.unread = process, descriptor, b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, pattern):
        """What is shown up to the end of the pattern's next match."""
        while not (found := re.search(pattern.encode(), self.unread)):
            assert select.select([self.descriptor], [], [], 120)[0], self.unread
            self.unread += os.read(self.descriptor, 1 << 16)
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown.decode(errors="replace")


@contextlib.contextmanager
def on_terminal(*words, env=None):
    """The program must leave the terminal's settings as it found them."""
    ours, theirs = pty.openpty()
    settings = termios.tcgetattr(theirs)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TERM": "xterm"} | (env or {})
    with subprocess.Popen(["setsid", "--ctty", *map(str, words)], env=environment, **streams) as process:
        try:
            yield Terminal(process, ours)
            assert process.wait(120) == 0
            assert termios.tcgetattr(theirs) == settings
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
