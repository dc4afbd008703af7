"""Recipe `classify`: fine-tunes an encoder to label texts or pairs of them."""
