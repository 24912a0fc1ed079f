"""One module per command. Expensive imports are lazy, so they load only when the command runs."""
