"""A process that is killed in the middle of its work on a database."""

SCRIPT = """
import os, signal, sqlalchemy
from {module} import main

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if {statement!r} in statement:
        os.kill(os.getpid(), signal.SIGKILL)

main()
"""


def killed_after(statement, module):
    """Python's arguments to run the module's main() until it has executed SQL that holds `statement`."""
    return ["-c", SCRIPT.format(module=module, statement=statement)]
