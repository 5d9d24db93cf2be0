"""What `import apex_C` finds after `install()`, unless a real Apex has built it."""

from surestep.integrations.apex.apex_C import *  # noqa: F403
