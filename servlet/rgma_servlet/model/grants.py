"""The grants and views in a table's definition."""

from dataclasses import dataclass
from typing import Annotated

from rgma.serialization import Key

SELECT, INSERT, DELETE = "SELECT", "INSERT", "DELETE"
USER, GROUP, PUBLIC = "USER", "GROUP", "PUBLIC"


@dataclass(frozen=True)
class Grant:
    """One privilege (SELECT, INSERT or DELETE) of one grantee."""

    privilege: Annotated[str, Key("privilege")]
    # USER, GROUP or PUBLIC, and the name of the user or group.
    grantee_type: Annotated[str, Key("sort")]
    grantee: Annotated[str, Key("grantee")]
    # The row rule: the condition that a tuple must meet. It may refer to the principal.
    predicate: Annotated[str | None, Key("predicate")] = None
    # WITH OVERWRITE: an INSERT may replace a latest tuple that does not meet `predicate`.
    allows_overwrite: Annotated[bool, Key("allows_overwrite")] = False

    @property
    def key(self) -> tuple[str, str, str]:
        return self.privilege, self.grantee_type, self.grantee


@dataclass(frozen=True)
class View:
    """A named subset of a table's columns and tuples, with separate grants."""

    name: Annotated[str, Key("name")]
    columns: Annotated[tuple[str, ...], Key("columns")]
    predicate: Annotated[str | None, Key("predicate")] = None
    grants: Annotated[tuple[Grant, ...], Key("grants")] = ()
