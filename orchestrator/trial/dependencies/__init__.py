"""Works out what a trial's result depends on beside its id, and whether that is still as it was."""
