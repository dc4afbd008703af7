"""Works out scores and order from the trials' reports and the present objective. Nothing else computes a score.

`objective` says what is optimized, `curve` follows one trial's reports, `standing` gives that trial's score and
whether it may win, and `ranking` orders trials and configurations. Throughout, a "loss" is a score whose sign is set
so that lower is better.
"""
