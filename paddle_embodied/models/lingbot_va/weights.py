"""The layouts of `lerobot/lingbot_va_*`, and of the `transformer` folder of `robbyant/lingbot-va-*`."""

from paddle_embodied.backbones.wan_dit import diffusers_names
from paddle_embodied.core.weights import WeightMap
from paddle_embodied.models.lingbot_va.policy import LingBotVAPolicy
from paddle_embodied.nn.naming import upstream_names

_ACTION_TIME = (
    (r"action_time\.embedding\.fc", "condition_embedder_action.time_embedder.linear_"),
    (r"action_time\.projection", "condition_embedder_action.time_proj"),
)


def weight_map(policy: LingBotVAPolicy) -> WeightMap:
    layouts = [(*_ACTION_TIME, *diffusers_names("dit.", prefix)) for prefix in ("transformer.", "")]
    tensors = upstream_names(policy, *layouts)
    text = [item for name, item in tensors.items() if name.startswith("dit.text_embedding.")]
    return WeightMap(
        tensors,
        ignored=(r"(transformer\.)?patch_embedding\..*", r"condition_embedder_action\.text_embedder\..*"),
        # Upstream copies the whole condition embedder for actions, and never runs the copy's text part.
        unused={item.names[0].replace("condition_embedder", "condition_embedder_action"): item.shape for item in text},
    )
