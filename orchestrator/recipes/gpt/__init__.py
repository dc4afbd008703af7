"""Recipe `gpt`: pretrains a GPT-2 from random weights."""
