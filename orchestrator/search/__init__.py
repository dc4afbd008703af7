"""Decides which trial runs next, and which trials go on. Start reading at `planner`.

Nothing here uses Ray or does I/O, so that a replay of recorded curves can drive the same code.

A "cell" is one combination of the grid axes, and a "scope" is the set of cells whose trials compete under one
scheduler. A "configuration" is a cell with one point of its search. Its "first trial" is the one that samplers and
schedulers see, and its "repeats" run it under further seeds. A "loss" is the objective, signed so that lower is better.
"Progress" is a fraction of the run if the recipe knows a run's length, and otherwise the reported step. The `sharing`
package explains "lineage", "trunk" and "fork point".
"""
