"""Changes that a replay's options make to a plan. Each returns a new plan, with a finding that says what."""

from rayreplay.plan.reshape.absent import fill_absent
from rayreplay.plan.reshape.capping import cap_sizes
from rayreplay.plan.reshape.editing import select
from rayreplay.plan.reshape.native import use_native_patterns
from rayreplay.plan.reshape.resizing import resize

__all__ = ["cap_sizes", "fill_absent", "resize", "select", "use_native_patterns"]
