"""The catalog's record of a site."""

from dataclasses import dataclass
from typing import Annotated, Any

from rgma.serialization import Key


@dataclass(frozen=True)
class Site:
    # The id of its data directory, which is also the origin in cursors. Its name and URL may change.
    id: Annotated[str, Key("id")]
    name: Annotated[str, Key("name")]
    url: Annotated[str, Key("url")]
    # The JSON Web Key that verifies the tokens which it signs.
    key: Annotated[dict[str, Any], Key("key")]
    # The id of the token with which it joined. None for a registry.
    token_id: Annotated[str | None, Key("token")] = None
    is_retired: Annotated[bool, Key("retired")] = False
