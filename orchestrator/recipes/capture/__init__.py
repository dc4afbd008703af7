"""Reads metrics from where other people's code sends them, for `script` and `function` alike.

- A source is where metrics come from: the printed output, or a library such as MLflow or TensorBoard.
- A tap is our wrapper around a library's call. It sends an event for each call.
- A reading holds the values of one printed line or of one call.
- A stream is a source, with a shape (how the value was given) and a phase (training, validation or test).
- The curve is the series of the trial's evaluations. Each objective is read from one stream, the most trusted one.
- The program's profile is what earlier trials have learned of the user's program, and the driver passes on.
"""
