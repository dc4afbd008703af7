"""Recipe `chat`: fine-tunes a causal language model on conversations, with LoRA or in full."""
