"""The `config.json` of transformers' models: what all have in common, and the sizes of Qwen3-VL and SmolVLM2."""

from typing import Any

from paddle_embodied.layouts.keys import Fields, Fixed, Key, Table, read_keys, section

# Older releases write all of these into every config, nested ones too. None changes what a forward pass computes.
_BOOKKEEPING = """
    _name_or_path _attn_implementation _attn_implementation_autoset _commit_hash _flash_attn_2_enabled architectures
    transformers_version transformers.js_config dtype torch_dtype torchscript use_bfloat16 tf_legacy_loss return_dict
    output_attentions output_hidden_states chunk_size_feed_forward use_cache gradient_checkpointing initializer_range
    finetuning_task id2label label2id num_labels problem_type task_specific_params tokenizer_class prefix
    is_encoder_decoder is_decoder add_cross_attention cross_attention_hidden_size tie_encoder_decoder
    tie_word_embeddings bos_token_id eos_token_id pad_token_id _pad_token_id sep_token_id decoder_start_token_id
"""
_GENERATION = """
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
    typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
    num_return_sequences output_scores return_dict_in_generate forced_bos_token_id forced_eos_token_id
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
"""
LLAMA = (
    Key("num_hidden_layers", "layers", 32),
    Key("hidden_size", "width", 4096),
    Key("num_attention_heads", "heads", 32),
    Key("num_key_value_heads", "key_heads", None),
    Key("head_dim", "head_size", None),
    Key("intermediate_size", "mlp", 11008),
    Key("rms_norm_eps", "epsilon", 1e-6),
)


QWEN3_VISION = (
    Key("depth", "layers", 27),
    Key("hidden_size", "width", 1152),
    Key("num_heads", "heads", 16),
    Key("intermediate_size", "mlp", 4304),
    Key("patch_size", "patch", 16),
    Key("temporal_patch_size", "temporal_patch", 2),
    Key("spatial_merge_size", "merge", 2),
    Key("deepstack_visual_indexes", "deepstack", [8, 16, 24]),
)
# Once a table has listed its model's own keys, these are the rest.
COMMON_KEYS: Table = (Fixed("pruned_heads", {}, None), _BOOKKEEPING, _GENERATION)


def finish_config(config: Fields) -> None:
    read_keys(config, COMMON_KEYS)
    config.finish()


def read_decoder(text: Fields, keys: Table, rope_base: float) -> tuple[dict[str, Any], Fields]:
    """The decoder's sizes, and the rotary settings that are left for the caller to take."""
    size = read_keys(text, keys)
    size["key_heads"] = size["key_heads"] or size["heads"]
    if size["head_size"] is None:
        if not all(isinstance(size[key], int) and size[key] > 0 for key in ("width", "heads")):
            raise text.refusal("num_attention_heads", size["heads"], "it and `hidden_size` must be whole numbers")
        size["head_size"] = size["width"] // size["heads"]
    text.expect("hidden_act", "silu")
    text.expect("attention_bias", False)
    text.expect("mlp_bias", False)
    text.ignore("attention_dropout", "max_position_embeddings", "pretraining_tp")
    # Release 5 of transformers joined `rope_theta` and `rope_scaling` into `rope_parameters`.
    older = {"rope_theta": text.take("rope_theta", rope_base), **(text.take("rope_scaling", None) or {})}
    rope = Fields(older | (text.take("rope_parameters", None) or {}), f"The rotary section of {text.where}")
    size["rope_base"] = rope.take("rope_theta")
    rope.expect("rope_type", "default")
    rope.expect("type", "default")
    return size, rope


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
