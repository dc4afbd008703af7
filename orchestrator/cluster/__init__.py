"""Holds all that touches Ray: Train groups, Tune trials, the mailbox between them, and the embedded cluster."""
