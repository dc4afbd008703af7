"""Further evaluations of a language model, beside its validation loss."""
