"""A recipe is what a trial runs. `recipe.Recipe` says what one can do, and `registry` finds one by its name."""
