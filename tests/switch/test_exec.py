"""`ranvier exec` is as its program is."""

import os
import pty
import signal
import subprocess
import sys

import pytest

EXEC = [sys.executable, "-m", "ranvier", "exec"]
either_way = pytest.mark.parametrize("options", [[], ["--report"]], ids=["plain", "report"])
COUNTING = """if True:
    import signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, [number := int(sys.argv[1])])
    print("ready", flush=True)
    signal.sigwait([number])
    sys.exit(8 if signal.sigtimedwait([number], 0.2) else 7)
"""


@either_way
def test_arguments_input_and_status_pass_through(options):
    text = "import sys; print(sys.argv[1:], input()); sys.exit(3)"
    arguments = ["--report", "-h", "--", "a b", "", "*"]
    command = [*EXEC, *options, sys.executable, "-c", text, *arguments]
    done = subprocess.run(command, input="typed", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, f"{arguments} typed\n")
    assert done.stderr == "ranvier: no model was opened\n" * len(options)


@either_way
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_program_once(options, number):
    command = [*EXEC, *options, sys.executable, "-c", COUNTING, str(int(number))]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        running.send_signal(number)
        assert running.wait(60) == 7


def test_ctrl_c_reaches_the_program_once():
    keyboard, terminal = pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [*EXEC, "--report", sys.executable, "-c", COUNTING, str(int(signal.SIGINT))]
    with subprocess.Popen([sys.executable, "-c", login, *command], stdin=terminal) as running:
        os.close(terminal)
        assert os.read(keyboard, 100).startswith(b"ready")
        os.write(keyboard, b"\x03")
        assert running.wait(60) == 7
    os.close(keyboard)


@either_way
@pytest.mark.parametrize("name", ["PIPE", "KILL"])
def test_death_by_a_signal_passes_through(options, name):
    done = subprocess.run([*EXEC, *options, "sh", "-c", f"kill -{name} $$"], capture_output=True)
    assert done.returncode == -signal.Signals[f"SIG{name}"]


@either_way
def test_what_cannot_be_run_is_explained(options, tmp_path):
    (script := tmp_path / "app.py").touch()
    for command, status in ((tmp_path / "absent", 127), (script, 126)):
        done = subprocess.run([*EXEC, *options, command], capture_output=True, text=True)
        assert done.returncode == status
        assert "ranvier exec python app.py" in done.stderr
