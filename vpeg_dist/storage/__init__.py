"""Atomic file operations on local disks and S3, hashing, and the workspace."""
