"""The model folder: claiming it, and writing files into it that are whole or absent."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from resnet50.messages import RunError

LOCK, HISTORY, CURVES = ".lock", "history.csv", "curves.png"
_DRAFT = ".resnet50-draft-"


@contextlib.contextmanager
def claimed(model_dir: Path | None) -> Iterator[Path]:
    """Makes the folder, proves it writable, keeps other runs out and clears old drafts."""
    model_dir = model_dir or Path(tempfile.mkdtemp(prefix="resnet50-"))
    with contextlib.ExitStack() as stack:
        try:
            model_dir.mkdir(parents=True, exist_ok=True)
            _lock(stack.enter_context((model_dir / LOCK).open("a")).fileno())
            tempfile.TemporaryFile(dir=model_dir).close()
            for draft in model_dir.glob(f"{_DRAFT}*"):
                shutil.rmtree(draft)
        except BlockingIOError as fault:
            raise RunError(f"--model_dir {model_dir} is in use by another run") from fault
        except OSError as fault:
            raise RunError(f"cannot use --model_dir {model_dir}: {fault.strerror}") from fault
        yield model_dir


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which becomes `path` in one step once it is on the disk."""
    try:
        # A folder, so that the draft has the final name and holds a writer's own scratch files.
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            yield draft
            _flush(draft)
            draft.replace(path)
        # Some network file systems cannot flush a folder.
        with contextlib.suppress(OSError):
            _flush(path.parent)
    except OSError as fault:
        raise RunError(f"cannot write {path}: {fault.strerror or fault}") from fault


def _lock(descriptor: int) -> None:
    """The system drops this lock when the process ends, however it ends."""
    if sys.platform == "win32":
        import msvcrt

        try:
            return msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as fault:
            raise BlockingIOError from fault
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass  # Cluster file systems are often mounted without locks.


def _flush(path: Path) -> None:
    # Windows flushes only a file that is open for writing.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
