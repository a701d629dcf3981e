"""Programs forked from a process that has its libraries loaded, which spares seconds a start."""

import multiprocessing
import os
import runpy
import sys

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preloaded"])


def _run_module(module, arguments, env, stdout, stderr):
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in [(1, stdout), (2, stderr)]:
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")


class ForkedProcess:
    """`python -m MODULE ARGUMENTS`, appending to two files, with the methods of a `Popen`."""

    def __init__(self, module, arguments, env, stdout, stderr):
        target_arguments = module, list(map(str, arguments)), dict(env), stdout, stderr
        self._process = _context.Process(target=_run_module, args=target_arguments)
        self._process.start()
        self.pid = self._process.pid
        self.terminate = self._process.terminate
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"still running after {timeout} s"
        return self.poll()

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)
