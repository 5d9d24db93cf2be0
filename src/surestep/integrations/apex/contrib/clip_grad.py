"""`apex.contrib.clip_grad`: torch's own function, which is batched by now."""

from torch.nn.utils import clip_grad_norm_

__all__ = ["clip_grad_norm_"]
