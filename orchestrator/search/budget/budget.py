from orchestrator.search.budget.limits import check_refresh, limits_of, spent_so_far  # noqa: F401  # SHIM
from orchestrator.search.budget.policy import Budget  # noqa: F401  # SHIM
