"""Works out what `sweep plan` shows: the trials to run, their estimated cost and their shared steps."""
