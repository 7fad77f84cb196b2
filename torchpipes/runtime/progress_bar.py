"""The progress bar of fits and of searches."""

import threading

from tqdm import tqdm


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """Without tqdm's watchdog thread: fits are faster in a process that has no other threads."""

    monitor_interval = 0


ProgressBar.set_lock(threading.RLock())  # tqdm's own lock would fix how multiprocessing starts workers
