"""Runs a command in a process that is forked from one which has done the imports, which are most of its time.

The suite types thousands of commands. Each still gets a process of its own, with its folder, variables and streams.
A command whose variables would change how Python starts is not run here, and neither is one that `Shell.start` starts.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import marshal
import os
import pkgutil
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

_READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ", "LD_")
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
_lock = threading.Lock()


def suits(environment):
    return _startup_variables(environment) == _startup_variables(_ENVIRONMENT)


def run(words, folder, environment, stdin):
    """Give what `subprocess.run` does."""
    ours, theirs = socket.socketpair()
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    source, source_end = os.pipe()
    with _lock:
        socket.send_fds(_server(), [b"!"], [theirs.fileno(), source, out_end, err_end])
    for descriptor in source, out_end, err_end, theirs.detach():
        os.close(descriptor)
    os.umask(umask := os.umask(0o077))
    with ours, ThreadPoolExecutor(3) as pool:
        variables = {name: os.fsdecode(value) for name, value in environment.items()}
        ours.sendall(marshal.dumps((list(map(os.fsdecode, words)), str(folder), variables, umask)))
        ours.shutdown(socket.SHUT_WR)
        pool.submit(_write, source_end, stdin)
        stdout, stderr = pool.map(_read, (out, err))
        return subprocess.CompletedProcess(words, int(ours.recv(16)), stdout, stderr)


def for_scripts():
    """Give what a shell script types for `clusterctl`, and the descriptor that the script must inherit."""
    with _lock:
        descriptor = _server().fileno()
    client = os.path.join(os.path.dirname(__file__), "warm_client.py")
    return shlex.join([sys.executable, "-IS", client, str(descriptor)]), descriptor


def _read(descriptor):
    with open(descriptor, "rb") as file:
        return file.read()


def _write(descriptor, data):
    with open(descriptor, "wb") as file:
        file.write(data)


def _startup_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", __file__, str(theirs.fileno())]
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd="/", env=_ENVIRONMENT, pass_fds=[theirs.fileno()])
    theirs.close()
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


def _await_command(requests):
    """Return only in a child, which is then set up as the command's process."""
    while True:
        _, descriptors, _, _ = socket.recv_fds(requests, 1, 4)
        if not descriptors:
            sys.exit()
        if not os.fork():
            break
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    requests.close()
    caller, *streams = descriptors
    command = os.fork()
    for number, stream in enumerate(streams):
        if not command:
            os.dup2(stream, number)
        os.close(stream)
    if command:
        os.write(caller, b"%d" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
        os._exit(0)
    with open(caller, "rb") as file:
        sys.argv[1:], folder, environment, umask = marshal.loads(file.read())
    for name in "stdin", "stdout", "stderr":  # The server's own may be seekable, and remember that.
        old = getattr(sys, name)
        new = open(old.fileno(), old.mode, 1 if name == "stderr" else -1, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None


def _prepare():
    """Do once what each command would do before it reads its words."""
    from clusterctl.cli import app

    for package in "cli.commands", "cli.views", "client", "sweep", "launch", "record":
        for module in pkgutil.iter_modules(importlib.import_module(f"clusterctl.{package}").__path__):
            if module.name not in ("dask", "gradients"):
                importlib.import_module(f"clusterctl.{package}.{module.name}")
    app.load = functools.cache(app.load)
    for name in app.COMMANDS:
        app.load(name)
    app.load("up").make_context("up", ["--nodes", "+1"])  # Typer imports its validators for the first such value.


if __name__ == "__main__":
    from clusterctl.__main__ import main

    gc.disable()
    _prepare()
    gc.freeze()
    gc.enable()
    _await_command(socket.socket(fileno=int(sys.argv[1])))
    main()
