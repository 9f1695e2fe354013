"""Prints the seconds and the peak memory that a new process takes to give two tokens.

python -m benchmarks.language.start FACE RUNTIME FOLDER PROMPT_LENGTH THREADS
"""

import json
import re
import sys
import time
from pathlib import Path


def main(face, runtime, folder, length, threads):
    started = time.perf_counter()
    from benchmarks.language import runtimes

    if face == "loop":
        generate = runtimes.PlainLoop(runtime, Path(folder), int(threads))
    else:
        generate = getattr(runtimes, f"{runtime}_generator")(Path(folder), int(threads))
    tokens = generate([100 + position % 100 for position in range(int(length))])
    next(tokens), next(tokens)
    seconds = time.perf_counter() - started
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"seconds": seconds, "bytes": 1024 * int(peak[1])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
