"""Maps a measurement name to a table name."""

import re
from functools import lru_cache

from rgma_servlet.model.tables import RESERVED_PREFIX
from rgma_servlet.sql.ddl_parser import MAX_NAME_LENGTH


@lru_cache(maxsize=4096)
def derive_table_name(measurement: str) -> str:
    """Return a valid table name for `measurement`.

    If two measurements get the same name, `series` still distinguishes them.
    """
    name = re.sub(r"^\W|[^\w.-]|^$", "_", measurement)
    return f"_{name}"[:MAX_NAME_LENGTH] if name.lower().startswith(RESERVED_PREFIX) else name[:MAX_NAME_LENGTH]
