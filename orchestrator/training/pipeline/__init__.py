"""The `pipeline` strategy: one model in stages, sized to devices of unequal speed and memory."""
