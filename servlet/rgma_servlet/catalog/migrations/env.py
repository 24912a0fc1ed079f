"""Alembic environment: runs the migrations on the connection supplied by the catalog."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
