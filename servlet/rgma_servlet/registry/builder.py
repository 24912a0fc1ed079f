"""Builds the registry of producers and consumers, and reconciles its tables with the recovered sessions."""

from typing import NamedTuple

from rgma_servlet.common.build_context import BuildContext, JobSpec
from rgma_servlet.registry.expiry import ExpiryService
from rgma_servlet.registry.registry_tables import Registry
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.builder import StoreServices


class RegistryServices(NamedTuple):
    registry: Registry
    jobs: list[JobSpec]


def build_registry_services(
    context: BuildContext, tracker: SessionTracker, storage: StoreServices, schema: SchemaManager
) -> RegistryServices:
    registry = Registry(context.settings.name, tracker, schema, storage.log_writer, context.clock)
    registry.reconcile_tables(storage.applier, storage.store)
    jobs = [
        JobSpec("expiry", 0.5, ExpiryService(tracker).run),
        JobSpec("registry", 5, registry.publish_changes, registry.wakeup_event, min_delay=0.05),
    ]
    return RegistryServices(registry, jobs)
