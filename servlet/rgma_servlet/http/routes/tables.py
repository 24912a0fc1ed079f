"""The route that describes a table."""

from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.schema.authorization import Authorizer

_INTERNAL_FIELDS = ("grants", "views", "followers", "rule", "agent_keys")


def build_routes(authorizer: Authorizer) -> ApiBlueprint:
    blueprint = ApiBlueprint("tables")
    route = blueprint.define_route

    @route("GET", "/tables/<table>", needs_current_catalog=True)
    def describe_table(call: Call, table: str) -> object:
        """Get a table's columns, key and retention."""
        table_fields = authorizer.describe_table(call.principal, table).to_dict()
        return {name: value for name, value in table_fields.items() if name not in _INTERNAL_FIELDS}

    return blueprint
