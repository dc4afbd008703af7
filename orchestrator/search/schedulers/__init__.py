"""Which trials go on. Each scheduler rebuilds all that it knows from the ledger."""
