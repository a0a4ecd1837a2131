"""Changes that a replay's options make to a plan. Each returns a new plan, with a finding that says what."""

from rayreplay.transform.absent import fill_absent
from rayreplay.transform.capping import cap_sizes
from rayreplay.transform.editing import select
from rayreplay.transform.native import use_native_patterns
from rayreplay.transform.pacing import with_pace
from rayreplay.transform.resizing import resize

__all__ = ["cap_sizes", "fill_absent", "resize", "select", "use_native_patterns", "with_pace"]
