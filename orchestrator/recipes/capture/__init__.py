"""Reads metrics from where other people's code sends them, for `script` and `function` alike.

- A source is where metrics come from: the printed output, or a library such as MLflow or TensorBoard.
- A tap is our wrapper around a library's call. It sends an event for each call.
- A reading holds the numbers of one printed line or of one call. Each number has a label, which says how it was given.
- A series holds the values of an objective that belong together: those of one label, in one run (see `series`).
- The choice is the one series that gives the score, or the several among which the user must pick (see `choice`).
- The curve is the chosen series, as the trial's reports.
- The program's profile is what earlier trials have learned of the user's program, and the driver passes on.
"""
