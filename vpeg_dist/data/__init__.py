"""The shard format, its manifest, resumable streaming and the importers."""
