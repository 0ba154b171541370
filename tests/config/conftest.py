from tests.isolation import restored_registries  # noqa: F401
