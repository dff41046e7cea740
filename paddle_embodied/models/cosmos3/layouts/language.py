"""The size of the two streams, which both layouts give in the keys of Qwen3-VL's text config."""

from typing import Any

from paddle_embodied.layouts.keys import Always, Fields, Fixed, Key, Section, Table, read_keys

TEXT_KEYS = (
    Key("num_hidden_layers", "language.layers", 36),
    Key("hidden_size", "language.width", 4096),
    Key("num_attention_heads", "language.heads", 32),
    Key("num_key_value_heads", "language.key_heads", 8),
    Key("head_dim", "language.head_size", 128),
    Key("intermediate_size", "language.mlp", 12288),
    Key("rms_norm_eps", "language.epsilon", 1e-6),
    Key("vocab_size", "vocab_size", 151_936),
    Always("language.qk_norm", True),
    Fixed("model_type", "qwen3_vl_text"),
    Fixed("hidden_act", "silu"),
    Fixed("attention_bias", False),
    Fixed("joint_attn_implementation", "two_way"),
    "attention_dropout max_position_embeddings",
)


def rope_keys(base: float = 5e6) -> Table:
    return (
        Fixed("rope_type", "default", written=True),
        Key("rope_theta", "language.rope_base", base),
        Key("mrope_section", "language.rope_sections", (24, 20, 20)),
        Fixed("mrope_interleaved", True, written=True),
    )


def read_language(text: Fields, rope_key: str) -> dict[str, Any]:
    """The rotary settings are nested under `rope_key`, but their base may stand beside it."""
    rope = Section(rope_key, rope_keys(text.take("rope_theta", 5e6)), is_optional=True)
    return read_keys(text, (*TEXT_KEYS, rope))
