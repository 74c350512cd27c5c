import subprocess
import sys


def test_child_processes_cannot_leave_the_machine():
    """It raises the audit event alone, so nothing is sent even if the guard is missing."""
    script = "import sys; sys.audit('socket.connect', None, ('example.invalid', 80))"
    assert b"may not connect" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr
