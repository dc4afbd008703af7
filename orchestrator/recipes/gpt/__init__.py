"""Implements the recipe `gpt`, which pretrains a GPT-2 from random weights."""
