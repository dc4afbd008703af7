"""Estimates what a far longer search of a cell would still gain, from how close its best results lie together.

The best of many draws rises with the logarithm of their number, in steps as large as the gaps among the best few. So
the gain grows with those gaps, and with the logarithm of how much longer a thorough search would be. That logarithm is
squared, since on recorded searches a young one's gaps understate what is left.
"""

import itertools
import math
import statistics
from collections.abc import Sequence

from orchestrator.core.scoring.objective import constraints_of
from orchestrator.core.scoring.standing import score_trial
from orchestrator.search.candidate import Candidate
from orchestrator.search.outlook import Outlook
from orchestrator.search.schedulers.leaderboard import Leaderboard
from orchestrator.spec.space import Cell

MIN_RIVALS = 3  # results beside the best that must be known
MAX_RIVALS = 8  # whose gaps to the best are averaged
THOROUGH_RUNS = 20  # the compute, in whole runs, with which a search usually gets into the best 1% of a space
TRIALS_PER_RUN = 2  # compute counts only as far as it has tried so many settings for each whole run
MIN_SHARE_OF_GAP = 0.1  # that is always taken to be left

MIN_POINTS_FOR_NOISE = 6
# The median absolute deviation of a curve's second differences, where its noise has a deviation of one.
SECOND_DIFFERENCE_SPREAD = statistics.NormalDist().inv_cdf(0.75) * math.sqrt(6)


def outlook_of(board: Leaderboard, cell: Cell, spent_runs: float) -> Outlook:
    """Return the outlook of a cell's search. The board holds the trials of that cell alone.

    The gain is unknown while the leader has not completed or has learned nothing, and while too few results are known.
    """
    eligible = [trial for trial in board.scored if not _breaks_constraints(trial)]
    leader = min(eligible, key=board.loss, default=None)
    if leader is None or board.loss(leader) == math.inf:
        return Outlook(spent_runs=spent_runs)
    best_loss = board.loss(leader)
    outlook = Outlook(spent_runs=spent_runs, best_loss=best_loss, noise=curve_noise(leader.smoothed_losses))

    trial_count = sum(board.weights)
    has_covered_axes = trial_count >= 2 * len(cell.dimensions()) + 2
    if leader.record.state != "completed" or board.is_leader_stuck or not has_covered_axes:
        return outlook
    final_losses = [
        loss for index, loss in board.known_losses(math.inf).items() if not _breaks_constraints(board.scored[index])
    ]
    gaps = sorted(abs(loss - best_loss) for loss in set(final_losses) - {best_loss, math.inf})
    if len(gaps) < MIN_RIVALS:
        return outlook
    # Trials that learn nothing all tie, so ties show that the top is flat only where most results are worse.
    tied_count = final_losses.count(best_loss)
    if 2 * tied_count <= len(final_losses):
        gaps = [0.0] * (tied_count - 1) + gaps
    return outlook._replace(expected_gain=expected_gain(gaps, trial_count, spent_runs))


def expected_gain(gaps: Sequence[float], trial_count: int, spent_runs: float) -> float:
    """Return the gain of a thorough search, given how far each other known result lies from the best, nearest first."""
    effort = max(min(spent_runs, trial_count / TRIALS_PER_RUN), 1)
    log_effort_left = math.log(max(THOROUGH_RUNS / effort, 1))
    return statistics.fmean(gaps[:MAX_RIVALS]) * max(log_effort_left**2, MIN_SHARE_OF_GAP)


def curve_noise(losses: Sequence[float]) -> float:
    """Return the deviation of the jitter in the second half of a curve, or zero if it is too short to tell."""
    if len(losses) < MIN_POINTS_FOR_NOISE:
        return 0.0
    late_losses = losses[-max(len(losses) // 2, MIN_POINTS_FOR_NOISE) :]
    steps = [after - before for before, after in itertools.pairwise(late_losses)]
    bends = [after - before for before, after in itertools.pairwise(steps)]
    usual_bend = statistics.median(bends)
    return statistics.median(abs(bend - usual_bend) for bend in bends) / SECOND_DIFFERENCE_SPREAD


def _breaks_constraints(trial: Candidate) -> bool:
    objectives = trial.spec.settings.objective
    return bool(constraints_of(objectives)) and not score_trial(trial.record, objectives).may_win
