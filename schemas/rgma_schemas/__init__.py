"""Standard grid tables, so that all sites publish the same table and column names."""

from importlib.resources import files


def standard_tables() -> dict[str, str]:
    """Return the CREATE TABLE IF NOT EXISTS statement of each standard table, keyed by table name."""
    scripts = sorted((path for path in files(__name__).iterdir() if path.name.endswith(".sql")), key=str)
    return {path.name.removesuffix(".sql"): path.read_text("utf-8") for path in scripts}
