"""Steers a search by what cheaper versions of the trial, the "rungs" of its `proxy`, have shown.

`rung_guide` and `full_size_guide` choose the trials, `evidence` gathers a cell's results, `surface` models them, and
`forecast` asks that model. All that they decide follows from the ledgers.
"""
