"""Write output files atomically, so that a full disk or an interrupt leaves the previous file intact."""

from pathlib import Path

from workbench.storage import write_whole


def write_output(path: Path, content: bytes) -> None:
    target = path.resolve()  # a symbolic link keeps pointing at the new content

    def write_temporary_file(temporary_path: Path) -> None:
        temporary_path.write_bytes(content)
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)

    try:
        write_whole(target, write_temporary_file, replace=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # a failed write names no file
    finally:
        target.with_name(f".{target.name}.lock").unlink(missing_ok=True)  # this directory is going to be shared
