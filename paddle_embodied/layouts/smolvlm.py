"""SmolVLM2's files: the sizes in its `config.json`, and the names of its tower's tensors."""

from typing import Any

from paddle_embodied.layouts.keys import Fields, Key, read_keys, section
from paddle_embodied.layouts.transformers import LLAMA, finish_config, read_decoder

VISION_RENAMES = [
    (r"^visual\.tower\.(patch|position)_embedding", r"visual.tower.embeddings.\1_embedding"),
    (r"^visual\.tower\.layers", "visual.tower.encoder.layers"),
    (r"^visual\.tower", "model.vision_model"),
    (r"^visual\.connector", "model.connector.modality_projection.proj"),
]
SIGLIP = (
    Key("num_hidden_layers", "layers", 12),
    Key("hidden_size", "width", 1152),
    Key("num_attention_heads", "heads", 16),
    Key("intermediate_size", "mlp", 3072),
    Key("patch_size", "patch", 32),
    Key("image_size", "image_size", 224),
)
# SmolVLM2's configs keep these from the code that trained it. transformers reads none of them.
_SMOLVLM_LEFTOVERS = """
    is_llama_config neftune_noise_alpha perceiver_config pixel_shuffle_factor qk_layer_norms rope_interleaved
    use_resampler use_reentrant_checkpointing use_base_siglip max_image_size size
"""


def read_smolvlm(config: Fields, text: Fields) -> dict[str, Any]:
    text.expect("model_type", "llama")
    language, rope = read_decoder(text, LLAMA, rope_base=1e4)
    rope.finish()
    vision = section(config, "vision_config")
    vision.expect("model_type", "smolvlm_vision")
    vision.expect("hidden_act", "gelu_pytorch_tanh")
    vision.expect("layer_norm_eps", 1e-6)
    vision.expect("num_channels", 3)
    vision.ignore("attention_dropout")
    model = {
        "vision": read_keys(vision, SIGLIP),
        "pixel_shuffle": config.take("scale_factor", 2),
        "language": language | {"qk_norm": False, "rope_sections": []},
        "vocab_size": text.take("vocab_size", 32_000),
    }
    config.ignore("vocab_size")  # the text config's is the one in use
    for part in (config, text, vision):
        part.ignore(*_SMOLVLM_LEFTOVERS.split())
    finish_config(vision)
    return model
