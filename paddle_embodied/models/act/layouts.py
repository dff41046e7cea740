"""LeRobot's ACT folder."""

from paddle_embodied.core.weights import LazyTensor
from paddle_embodied.layouts.keys import COUNT, Fixed, Key, renamed
from paddle_embodied.layouts.lerobot.reading import SavedPolicy
from paddle_embodied.layouts.lerobot.writing import NewPolicy
from paddle_embodied.models._visuomotor.layout import SHARED_KEYS, VisuomotorLayout
from paddle_embodied.models.act.processing import sequence_positions


class ActLayout(VisuomotorLayout):
    policy_type = "act"
    usual_modes = {"VISUAL": "MEAN_STD", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    table = (
        *SHARED_KEYS,
        Key("chunk_size", "action_horizon", 100, COUNT),
        Key("n_action_steps", "replan_steps", None),
        Key("dim_model", "token_width", 512),
        Key("n_heads", "heads", 8),
        Key("dim_feedforward", "mlp", 3200),
        Key("feedforward_activation", "activation", "relu", renamed(relu="relu", gelu="gelu")),
        Key("pre_norm", "pre_norm", False),
        Key("n_encoder_layers", "encoder_layers", 4),
        Key("n_decoder_layers", "decoder_layers", 1),
        Key("n_vae_encoder_layers", "vae_layers", 4),
        Key("latent_dim", "latent_dim", 32),
        Key("kl_weight", "kl_weight", 10.0),
        Key("dropout", "dropout", 0.1),
        Key("temporal_ensemble_coeff", "temporal_ensemble", None),
        Fixed("replace_final_stride_with_dilation", False),
    )

    def complete(self, saved: SavedPolicy) -> None:
        super().complete(saved)
        if not saved.config.take("use_vae", True):
            saved.model["vae_layers"] = 0

    def write_extras(self, new: NewPolicy) -> None:
        config = new.config
        sizes = {config.image_size, *new.cameras.values()}
        new.refuse({"model.image_size, since LeRobot's ACT does not resize": config.image_size and len(sizes) > 1})
        super().write_extras(new)
        new.keys["use_vae"] = bool(config.vae_layers)
        if config.vae_layers:
            positions = sequence_positions(2 + config.action_horizon, config.token_width)
            new.tensors["model.vae_encoder_pos_enc"] = LazyTensor.of(positions[None])
