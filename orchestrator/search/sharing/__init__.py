"""Plans how trials that begin alike train their common steps once.

Such trials form a "lineage", which is named by its "root": a digest of all that acts on them from the first step. A
trial's "trajectory" or "path" adds the steps at which further things begin to act on it, such as a cooldown. A running
trial is a "trunk". At each step where a queued trial begins to differ from it, it saves a checkpoint called a "fork
point", from which that trial then starts. A "spare" is a fork point that nobody waits for, but that later trials could
start from. A "deeper" fork point is one at a later step.
"""
