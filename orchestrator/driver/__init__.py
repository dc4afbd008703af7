"""The run loop: it turns what workers say into records and answers, and fills free slots. No Ray."""
