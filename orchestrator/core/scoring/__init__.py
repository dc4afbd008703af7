"""Works out scores and order from the trials' reports and the present objective. Nothing else computes a score.

`objective` says what is optimized, `rule` which report counts, and `curve` follows one trial's reports. `state` gives
the trial's state under that objective, and `standing` its score and whether it may win. `ranking` orders trials and
configurations, `finalists` and `race` choose those that are repeated, and `blocks` sums up over different problems.
 Throughout, a "loss" is a score whose sign is
set so that lower is better.
"""
