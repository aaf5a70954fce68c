"""Everything about a contraction that follows from the topology alone."""

from stoqjax.exact.plan.planner import (
    BYTES_PER_ENTRY,
    MAX_MEMORY,
    MAX_WORK,
    PLANS_KEPT,
    Cost,
    Plan,
    Problem,
    Request,
    ScheduledPlan,
    default_memory,
    full_cost,
    quick_cost,
    scheduled_plan,
)
from stoqjax.exact.plan.search import MAX_SEARCHED_NODES

__all__ = [
    "BYTES_PER_ENTRY",
    "MAX_MEMORY",
    "MAX_SEARCHED_NODES",
    "MAX_WORK",
    "PLANS_KEPT",
    "Cost",
    "Plan",
    "Problem",
    "Request",
    "ScheduledPlan",
    "default_memory",
    "full_cost",
    "quick_cost",
    "scheduled_plan",
]
