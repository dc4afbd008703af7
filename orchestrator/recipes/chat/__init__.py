"""Recipe `chat`: fine-tunes a causal language model on conversations, with LoRA or in full.

A turn is one answer with all that came since the previous answer. A row of the data holds one or more turns, and may
name a parent row whose turns come before its own, so the rows form trees. An example is a row with all its ancestors.
It is written out either by the model's chat template or with markers, which are fixed texts such as `<|prompt|>` before
each message. Tokens are "learned" or "labelled" if they count in the loss.
"""
