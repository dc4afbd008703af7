"""Statistical models of trials' results and costs."""
