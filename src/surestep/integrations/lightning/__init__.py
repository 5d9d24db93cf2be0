"""surestep inside Lightning: `Trainer(plugins=SurestepPrecision("bf16-weights"))`."""

from surestep.integrations._extras import require

require("lightning", extra="lightning")

from surestep.integrations.lightning.plugin import SurestepPrecision  # noqa: E402

__all__ = ["SurestepPrecision"]
