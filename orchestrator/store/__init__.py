"""Keeps the ledger, checkpoints and caches, in a folder or on S3. docs/store.md describes the format.

The "ledger" is a sweep's append-only log of records, and the "history" is the state that they give. The "driver" is the
process that runs the sweep. It holds the "claim", a lock whose rising number is the "epoch". A "generation" is a
snapshot of the history with the records that follow it, in files called "segments". A "part" is one Parquet file of a
trial's logged metrics.
"""
