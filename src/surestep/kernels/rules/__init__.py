"""The update rules, each written once in plain torch. `kernels/tracing` turns them into kernels.

The order of a rule's operations sets its rounding, and tests pin the bits of these.
"""
