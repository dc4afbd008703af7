"""Recipe `script`: any command, with its metrics read from what it prints.

`run` starts the script on each rank. A `watcher` takes in what the script prints, the events that its taps send (a tap
is our wrapper around a library's logging or saving call, see `capture`), and the files that it saves. The `monitor`
makes reports and checkpoints of those. A script cannot be asked to save, so a checkpoint is a copy of the folder that
it saves into, and the `timeline` works out which report each copy belongs to.
"""
