"""Ascend's `apex.contrib.combine_tensors`: many tensors in one vector, for one operation to reach all."""

from surestep.integrations.apex._combined import (
    combine_npu,
    get_aligned_storage_size,
    get_part_combined_tensor,
    is_combined_tensor_valid,
)

__all__ = ["combine_npu", "get_aligned_storage_size", "get_part_combined_tensor", "is_combined_tensor_valid"]
