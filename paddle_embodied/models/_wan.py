"""The base of the families that read video through Wan's VAE and text through UMT5."""

from collections.abc import Mapping
from typing import Any

from paddle_embodied.backbones.frozen import Umt5Text, WanVideo
from paddle_embodied.core.encoders import EncodedDataConfig, Encoder
from paddle_embodied.core.family import Config, Family


class WanFamily(Family[Config]):
    """Its config has `vae`, `vae_weights`, `text` and `text_weights`."""

    data_config_class = EncodedDataConfig
    needs_camera = True

    @property
    def vocab_size(self) -> int:
        return self.encoders["text"].size.vocab_size

    @property
    def encoders(self) -> Mapping[str, Encoder]:
        config: Any = self.config
        return {"vae": WanVideo(config.vae, config.vae_weights), "text": Umt5Text(config.text, config.text_weights)}
