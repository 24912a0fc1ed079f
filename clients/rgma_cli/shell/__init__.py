"""The SQL shell. Only this package imports prompt_toolkit, and only `rgma sql` on a terminal imports it."""
