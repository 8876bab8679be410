"""The importer interface and registry, and one importer module per source format."""
