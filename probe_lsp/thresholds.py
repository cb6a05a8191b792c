"""`[tool.probe.thresholds]`: where the rules for silent faults draw their lines."""

from typing import Annotated

import msgspec

_Factor = Annotated[float, msgspec.Meta(gt=1, le=1e30)]
_Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_Steps = Annotated[int, msgspec.Meta(ge=1, le=10**9)]


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    """The rules' manual says what each one means."""

    patience: _Steps = 100
    exploding_factor: _Factor = 100.0
    vanishing_factor: _Factor = 1e5
    least_loss_scale: _Positive = 1.0
    lost_share: _Share = 0.9
    update_ratio: _Positive = 0.5
    dead_share: _Share = 0.9
    saturated_slope: _Share = 0.1
    underflow_share: _Share = 0.5
    forecast_steps: _Steps = 200
    largest_logit: _Positive = 1000.0
    spike_factor: _Factor = 5.0
