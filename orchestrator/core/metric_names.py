"""Names the metrics that the shared trainer gives and that other packages rely on."""

# These are in every report. Scaling laws are fitted to the first two.
PARAMETERS = "model/parameters"
TOKENS = "train/tokens"
FLOPS = "train/flops"

# This is logged with each step, as the share of the run that is done.
PROGRESS = "train/progress"
