"""Find in a traceback, or in a program's output, the line that says what went wrong."""

from __future__ import annotations

import re
from collections.abc import Iterator

# Colours and cursor moves, window titles and links, character sets, and what remains of the kind.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
# PyTorch puts the rank before each line of a traceback, and torchrun's --tee the role.
_RANK = re.compile(r"^(?:\[(?:rank|default)\d+\]: ?)+")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(r"\s|[│╰|]|$")  # rich draws a box around the frames.
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(?::|$)")
# What a launcher, or another rank, raises because of the failure.
_CONSEQUENCE = re.compile(
    r"[\w.]*(?:ChildFailedError|CalledProcessError|SignalException|ProcessExitedException)\b"
    r"|.*Connection (?:closed|reset) by peer"
)
_NOT_FATAL = re.compile(r"Exception ignored|--- Logging error")
_HYDRA_HINT = "Set the environment variable HYDRA_FULL_ERROR=1"
_HYDRA_START = "Error executing job with overrides"
_COMPLAINT = re.compile(r"(?i:\b(?:error|fatal)\b ?:)|^[\w.]*(?:Error|Exception)\b")
_LAST_WORDS = 40  # How many lines loggers and exit handlers may print after the cause.
_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|CUDA failure.*out of m"
    r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation|torch\S*\.OutOfMemoryError"
    r"|CUDNN_STATUS\w*_DEVICE_ALLOCATION_FAILED|(?:\[CUDA\]|CUDA driver error): out of memory",
    re.IGNORECASE,
)
_MEMORY_HINT = "CUDA out of memory: use smaller batches, or fewer trials_per_device."
_EXCERPT_LINES = 25
_LINES_ABOVE = 12
_LINES_BELOW = 3
_WIDEST_LINE = 1000
OUTPUT_FOLLOWS = " Its output ends with:"
# A line in a trial's log, before the output of each attempt but the first.
ATTEMPT_MARK = "--- attempt {} ---"


def without_escapes(text: str) -> str:
    return _ESCAPE.sub("", text) if "\x1b" in text else text


def as_shown(text: str) -> list[str]:
    """Return the lines as a terminal would leave them, with a progress bar as it was last drawn."""
    lines = _CONTROL.sub("", without_escapes(text)).split("\n")
    return [line.rstrip().rpartition("\r")[2] for line in lines]


def is_out_of_memory(text: str | None) -> bool:
    """Return whether an error says, in any library's words, that the GPU's memory ran out."""
    return _OUT_OF_MEMORY.search(text or "") is not None


def with_memory_hint(text: str) -> str:
    """Return an error with the way out, if it says that the GPU's memory ran out."""
    return f"{text}\n{_MEMORY_HINT}" if is_out_of_memory(text) else text


def excerpt(output: str) -> str:
    """Return the last lines of ``output``, or those around its cause if that lies further up."""
    lines = [line[:_WIDEST_LINE] for line in as_shown(output) if line.strip()]
    return with_memory_hint("\n".join(_telling_lines(lines)))


def _telling_lines(lines: list[str]) -> list[str]:
    tail_start = max(len(lines) - _EXCERPT_LINES, 0)
    found = find_cause(lines)
    if found is None:
        return lines[tail_start:]
    cause = found[0]
    context_start = max(cause - _LINES_ABOVE, 0)
    heading = _heading_of(lines, cause, context_start)
    if heading >= tail_start:
        return lines[tail_start:]
    above = lines[heading:cause]
    if heading < context_start:
        above = [lines[heading], "  ...", *lines[context_start:cause]]
    below = lines[cause:]
    if len(below) > _EXCERPT_LINES:
        below = [*below[: _LINES_BELOW + 1], "...", *below[-_LINES_BELOW:]]
    return above + below


def _heading_of(lines: list[str], cause: int, context_start: int) -> int:
    """Return where the traceback above ``cause`` begins, without which it would not look like one.

    If there is none, that is ``context_start``.
    """
    headings = [i for i in range(cause) if _TRACEBACK.search(lines[i]) or _HYDRA_START in lines[i]]
    if not headings:
        return context_start
    starts_among_frames = lines[context_start][0] in " [│"
    if headings[-1] >= context_start or starts_among_frames:
        return headings[-1]
    return context_start


def find_cause(lines: list[str]) -> tuple[int, str] | None:
    """Return the position and the text of the exception, or complaint, that ended the program."""
    lines = [_RANK.sub("", line) for line in lines]
    raised = list(_exceptions(lines))
    echoes = [index for index in raised if _CONSEQUENCE.match(lines[index])]
    # Each of the other ranks may print a traceback between the cause and its first echo.
    earliest = echoes[0] - 5 * _LAST_WORDS if echoes else len(lines) - _LAST_WORDS
    own = [index for index in raised if index >= earliest and index not in echoes]
    candidates = own or _hydra_message(lines) or _complaints(lines, echoes) or echoes
    if not candidates:
        return None
    return candidates[-1], _with_detail(lines, candidates[-1])


def _exceptions(lines: list[str]) -> Iterator[int]:
    """Yield the position of the first line after the frames of each traceback."""
    is_open = False
    for index, line in enumerate(lines):
        if _TRACEBACK.search(line):
            is_open = not (index and _NOT_FATAL.match(lines[index - 1]))
        elif is_open and not _FRAME.match(line) and _EXCEPTION.match(line):
            is_open = False
            yield index
        elif is_open and re.match(r"\s+\| [\w.]+(?:Error|Exception)\b", line):  # Of a group.
            yield index


def _hydra_message(lines: list[str]) -> list[int]:
    """Return the position of Hydra's own error, which has no traceback but ends with a hint."""
    hints = [index for index, line in enumerate(lines) if line.startswith(_HYDRA_HINT)]
    if not hints:
        return []
    before = range(max(hints[-1] - _LAST_WORDS, 0), hints[-1])
    starts = [index + 1 for index in before if lines[index].startswith(_HYDRA_START)]
    if starts:
        return starts[-1:]
    # With no job, the message is all of the output but for warnings.
    return [i for i in before if not re.match(r"\s|$|\S+:\d+: \w*Warning|\[\d", lines[i])][:1]


def _complaints(lines: list[str], echoes: list[int]) -> list[int]:
    """Return the positions of the last lines that speak of an error, outside any traceback."""
    end = echoes[0] if echoes else len(lines)
    last = range(max(end - _LAST_WORDS, 0), end)
    return [i for i in last if _COMPLAINT.search(lines[i]) and not _is_ignored(lines, i)]


def _is_ignored(lines: list[str], index: int) -> bool:
    above = (line for line in reversed(lines[:index]) if not _FRAME.match(line))
    is_raised = _TRACEBACK.search(next(above, "")) is not None
    return is_raised or _NOT_FATAL.match(lines[index]) is not None


def _with_detail(lines: list[str], index: int) -> str:
    """Return the line, together with the next if it ends with a colon."""
    line = lines[index].strip(" |")
    if line.endswith(":"):
        line += " " + next((after.strip() for after in lines[index + 1 :] if after.strip()), "")
    return line.strip()
