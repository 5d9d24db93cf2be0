"""What `import amp_C` finds after `install()`, unless a real Apex has built it."""

from surestep.integrations.apex.amp_C import *  # noqa: F403
