"""Validation of the names that clients choose for users, groups, producers, consumers and submissions."""

MAX_NAME_LENGTH = 255


def is_valid_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
