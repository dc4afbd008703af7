import contextlib
import os
import pty
import re
import subprocess
import sys
import termios

import pyte

SOURCE = """
import os, time

def main(params, trial):
    trial.report({"loss": params["x"]})
    while params["x"] == 2 and not os.path.exists("release"):
        time.sleep(0.02)
"""


def test_a_terminal_shows_a_live_table_that_gives_way_to_the_summary(project):
    project.function(
        SOURCE, space={"params.x": [0.25, 2], "params.tag": ["[red]text[/red]"]}, limits={"concurrency": 1}
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 120))
    env = {**os.environ, **project.env, "TERM": "xterm", "COLUMNS": "120", "LINES": "50"}
    command = [sys.executable, "-m", "orchestrator", "run", "sweep.yaml"]
    project.children.append(driver := subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs))
    os.close(theirs)
    stream = pyte.ByteStream(screen := pyte.Screen(120, 50))

    def shown():
        return "\n".join(screen.display)

    live = r"1 running, 1 completed. 1 of 1 slots busy.*\nleader .*\n\w+ +completed +0.25 .*\[red\]text.*\n\w+ +running +2 "
    while not re.search(live, shown()):
        stream.feed(os.read(ours, 4096))
    assert shown().count("leader") == 1
    project.write("release", "")
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):  # which is how it ends
        while data := terminal.read(4096):
            stream.feed(data)
    assert driver.wait() == 0 and "2 completed" in shown()
    assert "slots busy." not in shown() and "leader" not in shown() and not screen.cursor.hidden
