"""Finding the error that ended a process in its console output."""

import re

from expspec.verify.logs.entries import Crash

# What torchrun, Ray and `srun --label` put before the lines of a worker.
_PREFIX = re.compile(r"(\[(rank|default)\d+\]:|\([\w.:]+ pid=\d+[^)]*\)|\d+:(?= ))\s?")
_TRACEBACK = "Traceback (most recent call last)"
_EXCEPTION = re.compile(r"(\w+\.)*(\w*(Error|Exception|Interrupt|Exit)\w*|[A-Z]\w*(?=: ))(\(\w+\))?(:.*)?")
# Only the traceback of an uncaught exception starts at the top of the program. Rewards that run generated code print
# such tracebacks too, but from a temporary file or a string.
_TOP_FRAME = re.compile(r'File "(?!/tmp/|<string>|<stdin>).*", line \d+, in (<module>|_run_module_as_main)')
_HARMLESS = ("Exception ignored", "--- Logging error ---")
_HYDRA_FAILURE = "Error executing job with overrides"
# Ray's error goes on with the worker's frames, and ends with the real one.
_RAY_WRAPPER = "ray.exceptions.RayTaskError"
_FATAL = re.compile(
    r"(slurmstepd\S*|\[[\d:.T-]+\]) error: .*(CANCELLED AT|oom[-_]kill).*"
    r"|srun: error: .*(Killed|Out Of Memory|Segmentation fault|Exited with exit code).*"
    r"|(\S+: line \d+: +\d+ )?(Killed|Terminated|Aborted|Segmentation fault|Bus error)( +\(core dumped\).*| {2,}.*)?"
    r"|Fatal Python error: .*"
    r"|\[.*Watchdog caught collective operation timeout.*"
    r"|(\w+\.)*(OutOfMemoryError|DeadKernelError|RuntimeError(?=: CUDA (out of memory|error))): .*"
)
_LONGEST_LINE = 2000
# A handled exception is taken for the end of the run only if hardly anything follows it.
_LINES_AFTER_LAST_TRACEBACK = 10


class CrashFinder:
    """Takes the lines between a log's rows, and says which of them is a fatal error."""

    def __init__(self) -> None:
        self._previous = ""
        self._in_traceback = self._is_uncaught = self._is_harmless = self._has_frame = False
        self._handled: Crash | None = None
        self._lines_since = 0

    def feed(self, line: str, number: int | None) -> Crash | None:
        """The crash, if this line names an error that certainly ended the process."""
        line = line[:_LONGEST_LINE]
        while prefix := _PREFIX.match(line):
            line = line[prefix.end() :]
        previous, self._previous, text = self._previous, line, line.strip()
        self._lines_since += 1
        if _TRACEBACK in line:
            self._in_traceback, self._has_frame = True, False
            self._is_uncaught = previous.startswith(_HYDRA_FAILURE)
            self._is_harmless = any(words in previous for words in _HARMLESS)
        elif self._in_traceback and text.startswith('File "'):
            self._is_uncaught |= not self._has_frame and bool(_TOP_FRAME.match(text))
            self._has_frame = True
        elif self._in_traceback and _EXCEPTION.fullmatch(line.rstrip()) and not text.startswith(_RAY_WRAPPER):
            self._in_traceback = False
            if self._is_uncaught and not self._is_harmless:
                return Crash(text, number)
            if not self._is_harmless:
                self._handled, self._lines_since = Crash(text, number), 0
        elif _FATAL.fullmatch(text):
            return Crash(text, number)
        return None

    def training_went_on(self) -> None:
        self._handled = None

    def at_end(self) -> Crash | None:
        """The traceback with which the output ends, even if the program caught the exception or the text is cut."""
        if self._in_traceback and self._is_uncaught and not self._is_harmless:
            return Crash(_TRACEBACK)
        return self._handled if self._lines_since <= _LINES_AFTER_LAST_TRACEBACK else None
