"""The mapping of agents' tags and fields to columns, which is stored in a table's definition."""

from dataclasses import dataclass
from typing import Annotated

from rgma.serialization import Key

# A Prometheus label has the role TAG, and a metric's name has the role MEASUREMENT.
TAG, FIELD, MEASUREMENT = "tag", "field", "measurement"


@dataclass(frozen=True)
class AgentKey:
    """The permanent mapping of one tag, field or measurement name to a column."""

    role: Annotated[str, Key("role")]
    # Case-sensitive, as the agent sends it.
    name: Annotated[str, Key("name")]
    column: Annotated[str, Key("column")]
    # True if the column was added for this key. Other columns may have several keys.
    is_exclusive: Annotated[bool, Key("is_exclusive")]
