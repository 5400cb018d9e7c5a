"""Benchmark problems. Each module in `EXAMPLES` has a function `demonstrate()`."""

from . import double_slit, five_joint_arm, two_link_arm, two_state

EXAMPLES = {
    "two-state": two_state,
    "two-link-arm": two_link_arm,
    "double-slit": double_slit,
    "five-joint-arm": five_joint_arm,
}
