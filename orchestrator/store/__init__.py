"""Keeps the ledger, checkpoints and caches, in a folder or on S3. docs/store.md describes the format."""
