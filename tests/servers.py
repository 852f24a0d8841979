"""Throwaway servers for the tests, which listen on loopback only."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
import warnings

import pytest


def unavailable(reason):
    """Skip loudly. CI has everything, so there it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    warnings.warn(reason, stacklevel=1)
    pytest.skip(reason)


def require(program):
    if not shutil.which(program):
        unavailable(f"{program} IS NOT TESTED: put it on the PATH")


@contextlib.contextmanager
def serving(command, folder=None, env=None):
    """Yield the port of a server whose command line holds `{port}`, and may hold `{folder}`."""
    program, *arguments = command.split()
    require(program)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        line = [program, *(argument.format(port=port, folder=scratch) for argument in arguments)]
        process = subprocess.Popen(line, cwd=folder or scratch, env=env, stdout=log, stderr=log)
        try:
            for _ in range(1200):
                with socket.socket() as client:
                    if process.poll() is not None or client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            assert process.poll() is None, f"{program} has exited"
            yield port
        finally:
            process.terminate()
            process.wait()
            log.seek(0)
            print(log.read().decode(errors="replace")[-5000:])  # which pytest shows if the test failed
