"""Names the metrics that the shared trainer or a user's program gives, and that other packages rely on."""

# These are in every report. Scaling laws are fitted to the first two.
PARAMETERS = "model/parameters"
TOKENS = "train/tokens"
FLOPS = "train/flops"

# This is logged with each step, as the share of the run that is done.
PROGRESS = "train/progress"

# A user's program says with these how far it has come.
STEP_NAMES = ("step", "global_step")
COUNTERS = ("epoch", *STEP_NAMES, "iter", "iteration")
