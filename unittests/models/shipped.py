"""The package's own families, without those that other tests register."""

from paddle_embodied.api.configs import known_models
from paddle_embodied.core.processors import EPISODES

FAMILIES = {name: kind for name, kind in known_models().items() if kind.__module__.startswith("paddle_embodied")}
POLICY_FAMILIES = {name: kind for name, kind in FAMILIES.items() if EPISODES in kind.sample_kinds}
