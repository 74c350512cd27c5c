"""Spreading work over processes that end when their parent does."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress

from mnistlab.errors import MnistlabError

MOST_WORKERS = 16
JOBS_AHEAD = 4  # for each worker; results wait in memory until they are taken


def on_every_core[Job, Result](work: Callable[[Job], Result], jobs: Sequence[Job]) -> Generator[Result]:
    """Like `map`. Closing it stops the processes."""
    # Unlike multiprocessing, loky neither forks a threaded process nor runs the user's script again.
    import loky

    if (workers := min(loky.cpu_count(), len(jobs), MOST_WORKERS)) == 1:
        yield from map(work, jobs)
        return
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_follow_parent, initargs=(os.getpid(),), env={"OPENBLAS_NUM_THREADS": "1"}
    )
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) == JOBS_AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except loky.BrokenProcessPool as error:
        raise MnistlabError(
            "a process that was decoding images died, perhaps for lack of memory\n"
            "Set LOKY_MAX_CPU_COUNT=1 to decode one image at a time."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _follow_parent(parent_pid: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does, even if it is killed."""
    import psutil

    def end_with(parent: psutil.Process) -> None:
        with suppress(psutil.NoSuchProcess):
            while parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with, args=(psutil.Process(parent_pid),), daemon=True).start()
