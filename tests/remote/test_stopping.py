import signal
import time

import pytest

from remote.harness import eventually, finish

DEAF = "signal.signal(signal.SIGINT, signal.SIG_IGN)"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_stops_the_job_and_returns_its_files(project, sleeper, number):
    process = project.start("--run", f"echo half >part; {sleeper.command()}", "--fetch", "part")
    assert process.stdout.readline() == "ready\n"
    assert sleeper.alive()
    process.send_signal(number)
    assert finish(process).returncode == 130
    assert not sleeper.alive()
    assert (project.out / "part").read_text() == "half\n"


def test_an_interrupted_compile_that_exits_cleanly_does_not_start_the_run(project, sleeper):
    polite = sleeper.command("signal.signal(signal.SIGINT, lambda *_: os._exit(0))")
    process = project.start("--compile", polite, "--run", "echo ran")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert (done.returncode, done.stdout) == (130, "")


@pytest.mark.slow
def test_a_second_interrupt_leaves_and_a_deaf_job_is_still_killed(project, sleeper):
    process = project.start("--run", f"touch part; {sleeper.command(DEAF)}", "--fetch", "part")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert any("stopping the job" in line for line in process.stderr)
    time.sleep(0.6)  # sooner, it would count as the same signal
    process.send_signal(signal.SIGINT)
    assert finish(process).returncode == 130
    assert not project.out.exists()
    eventually(lambda: not sleeper.alive())


def test_the_job_ends_when_the_command_is_killed(project, sleeper, tmp_path):
    project.env["TMPDIR"] = str(tmp_path)
    process = project.start("--run", sleeper.command())
    assert process.stdout.readline() == "ready\n"
    process.kill()
    eventually(lambda: not sleeper.alive())


def test_the_time_limit_stops_the_job_and_returns_its_files(project):
    done = project.run("--run", "echo half >part; sleep 300", "--timeout", "2s", "--fetch", "part")
    assert done.returncode == 124
    assert "--run was stopped at the time limit of 2 s" in done.stderr
    assert (project.out / "part").read_text() == "half\n"


def test_the_time_limit_covers_the_compile(project):
    done = project.run("--compile", "sleep 300", "--run", "echo ran", "--timeout", "0.2")
    assert (done.returncode, done.stdout) == (124, "")
    assert "--compile was stopped" in done.stderr


def test_a_process_in_another_session_does_not_outlive_the_job(project, sleeper):
    done = project.run("--run", f"({sleeper.command('os.setsid()')} &) | head -1")
    assert (done.returncode, done.stdout) == (0, "ready\n")
    assert "killed the processes that were still running" in done.stderr
    assert not sleeper.alive()


def test_a_job_sees_its_orphans_end(project):
    line = "(sleep 0.1 & echo $! >pid); while kill -0 $(cat pid); do sleep 0.05; done"
    assert project.run("--run", line, "--timeout", "60").returncode == 0


def test_a_closed_pipe_stops_the_job_and_returns_its_files(project):
    process = project.start("--run", "touch part; yes", "--fetch", "part")
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert finish(process).returncode == 141
    assert (project.out / "part").exists()
