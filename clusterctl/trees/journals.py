"""An SQLite database and its journal are one thing in several files. Mixing two writers' files would lose rows."""

_ENDINGS = "-wal", "-journal"
_MAGIC = b"SQLite format 3\0"


def database_of(path: str) -> str:
    return next((path.removesuffix(ending) for ending in _ENDINGS if path.endswith(ending)), path)


def partners_of(path: str) -> list[str]:
    """Give the other files that would belong with that one, if it were a database or a journal."""
    database = database_of(path)
    return [database] if database != path else [path + ending for ending in _ENDINGS]


def is_database(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False
