"""Low-rank adapters on our linear layers."""

from paddle import Tensor, nn

from paddle_embodied import ops
from paddle_embodied.core import paths
from paddle_embodied.core.config import TrainingConfig
from paddle_embodied.core.errors import require, unknown
from paddle_embodied.nn.layers import Linear, constant_parameter, freeze


class Adapter(nn.Layer):
    """Adds (alpha / r) x A B. B starts at zero, so training starts from the base model."""

    def __init__(self, inputs: int, outputs: int, config: TrainingConfig) -> None:
        super().__init__()
        rank, bound = config.lora_r, inputs**-0.5
        gaussian = config.lora_init == "gaussian"
        start = nn.initializer.Normal(0.0, 1 / rank) if gaussian else nn.initializer.Uniform(-bound, bound)
        self.A = self.create_parameter([inputs, rank], default_initializer=start)
        self.B = constant_parameter(self, [rank, outputs], 0.0)
        self.scale, self.dropout = config.lora_alpha / rank, config.lora_dropout

    def forward(self, x: Tensor) -> Tensor:
        x = ops.dropout(x, self.dropout * self.training)
        return ops.linear(ops.linear(x, self.A) * self.scale, self.B)


def add_adapters(policy: nn.Layer, config: TrainingConfig) -> None:
    """Freezes the policy, then adapts the target layers and thaws what is trained in full."""
    targets = config.lora_target_modules or policy.plan.lora_targets
    require(targets, "This family has no default LoRA layers. Name some with --lora-target-modules.")
    in_full = policy.plan.lora_trained if config.lora_modules_to_save is None else config.lora_modules_to_save
    parameters = dict(policy.named_parameters())
    thawed = set(paths.select(parameters, in_full, "--lora-modules-to-save"))
    linears = {name: layer for name, layer in policy.named_sublayers() if isinstance(layer, Linear)}
    for target in targets:
        if not any(paths.ends_with(name, target) for name in linears):
            raise unknown("layer in --lora-target-modules:", target, {name.rpartition(".")[2] for name in linears})
    freeze(policy)
    for name, layer in linears.items():
        if f"{name}.weight" not in thawed and any(paths.ends_with(name, target) for target in targets):
            layer.lora = Adapter(layer.weight.shape[0], layer.weight.shape[1], config)
            if config.lora_bias == "lora_only":
                thawed.add(f"{name}.bias")
    for name, parameter in parameters.items():
        if name in thawed or (config.lora_bias == "all" and name.endswith(".bias")):
            parameter.stop_gradient = False
