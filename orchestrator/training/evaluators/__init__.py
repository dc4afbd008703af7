"""Evaluates a language model on further data, beside its validation loss."""
