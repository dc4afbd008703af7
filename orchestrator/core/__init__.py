"""What every layer speaks: errors, records, messages, history, ranking, ids and the base classes of configs."""
