"""The arrays of openpi's JAX model, under the names and in the shapes of its PyTorch model."""

import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paddle_embodied.core.errors import brief, require
from paddle_embodied.layouts.orbax import OrbaxArrays, RenamedArrays, Rule

logger = logging.getLogger(__name__)

_IMAGE, _LLM = "params.PaliGemma.img", "params.PaliGemma.llm"
_BLOCK = f"{_IMAGE}.Transformer.encoderblock"
_ATTENTION = f"{_BLOCK}.MultiHeadDotProductAttention_0"
_VLM, _EXPERT = "paligemma_with_expert.paligemma", "paligemma_with_expert.gemma_expert.model"
_TOWER = f"{_VLM}.model.vision_tower.vision_model"
_HEADS = "action_in_proj action_out_proj time_mlp_in time_mlp_out state_proj action_time_mlp_in action_time_mlp_out"
_USUAL_RANKS = (16, 32)  # of the language model's and the expert's adapters in openpi's configs, where alpha equals it


def _from_heads(kernel: np.ndarray) -> np.ndarray:
    """[heads, head size, width] to [width, heads * head size]."""
    return kernel.reshape(-1, kernel.shape[-1]).T


def _to_heads(kernel: np.ndarray) -> np.ndarray:
    """[heads, width, head size] to [heads * head size, width]."""
    return kernel.transpose(0, 2, 1).reshape(-1, kernel.shape[1])


def _dense(array: str, tensor: str, convert: Callable[[np.ndarray], np.ndarray] = np.transpose) -> Iterator[Rule]:
    yield Rule(f"{array}.kernel", f"{tensor}.weight", convert)
    yield Rule(f"{array}.bias", f"{tensor}.bias", np.ravel)


def _norm(array: str, tensor: str) -> Iterator[Rule]:
    """Of any kind: a checkpoint has only some of these."""
    yield Rule(f"{array}.scale", f"{tensor}.weight")
    yield Rule(f"{array}.bias", f"{tensor}.bias")
    yield from _dense(f"{array}.Dense_0", f"{tensor}.dense")


def _vision_rules() -> Iterator[Rule]:
    layer = f"{_TOWER}.encoder.layers.{{}}"
    yield from _dense(f"{_IMAGE}.embedding", f"{_TOWER}.embeddings.patch_embedding", lambda k: k.transpose(3, 2, 0, 1))
    yield Rule(f"{_IMAGE}.pos_embedding", f"{_TOWER}.embeddings.position_embedding.weight", lambda table: table[0])
    for number in range(2):
        yield from _norm(f"{_BLOCK}.LayerNorm_{number}", f"{layer}.layer_norm{number + 1}")
        yield from _dense(f"{_BLOCK}.MlpBlock_0.Dense_{number}", f"{layer}.mlp.fc{number + 1}")
    for part in ("query", "key", "value"):
        yield from _dense(
            f"{_ATTENTION}.{part}", f"{layer}.self_attn.{part[0]}_proj", lambda k: k.reshape(len(k), -1).T
        )
    yield from _dense(f"{_ATTENTION}.out", f"{layer}.self_attn.out_proj", _from_heads)
    yield from _norm(f"{_IMAGE}.Transformer.encoder_norm", f"{_TOWER}.post_layernorm")
    yield from _dense(f"{_IMAGE}.head", f"{_VLM}.model.multi_modal_projector.linear")


def _gemma_rules(suffix: str, model: str) -> Iterator[Rule]:
    layer, attention, mlp = f"{model}.layers.{{}}", f"{_LLM}.layers.attn", f"{_LLM}.layers.mlp{suffix}"
    yield Rule(f"{attention}.q_einsum{suffix}.w", f"{layer}.self_attn.q_proj.weight", _to_heads)
    yield Rule(f"{attention}.kv_einsum{suffix}.w", f"{layer}.self_attn.k_proj.weight", lambda w: _to_heads(w[0]))
    yield Rule(f"{attention}.kv_einsum{suffix}.w", f"{layer}.self_attn.v_proj.weight", lambda w: _to_heads(w[1]))
    yield Rule(f"{attention}.attn_vec_einsum{suffix}.w", f"{layer}.self_attn.o_proj.weight", _from_heads)
    yield Rule(f"{mlp}.gating_einsum", f"{layer}.mlp.gate_proj.weight", lambda w: w[0].T)
    yield Rule(f"{mlp}.gating_einsum", f"{layer}.mlp.up_proj.weight", lambda w: w[1].T)
    yield Rule(f"{mlp}.linear", f"{layer}.mlp.down_proj.weight", np.transpose)
    yield from _norm(f"{_LLM}.layers.pre_attention_norm{suffix}", f"{layer}.input_layernorm")
    yield from _norm(f"{_LLM}.layers.pre_ffw_norm{suffix}", f"{layer}.post_attention_layernorm")
    yield from _norm(f"{_LLM}.final_norm{suffix}", f"{model}.norm")


_RULES = (
    *_vision_rules(),
    Rule(f"{_LLM}.embedder.input_embedding", f"{_VLM}.lm_head.weight"),
    *_gemma_rules("", f"{_VLM}.model.language_model"),
    *_gemma_rules("_1", _EXPERT),
    *(rule for head in _HEADS.split() for rule in _dense(f"params.{head}", head)),
)


def tensor_names(arrays: OrbaxArrays) -> list[str]:
    """Without the layers' numbers, so that no array need be opened."""
    names = [rule.tensor for rule in _RULES if rule.array in arrays.names]
    require(
        any(name.startswith(_VLM) for name in names),
        f"{arrays.folder} is an Orbax checkpoint, but not of the weights of openpi's π0 or π0.5. It has: "
        f"{brief(arrays.names, 3)}. Give the folder that holds openpi's params/.",
    )
    return names


def _factors(array: str) -> tuple[str, str]:
    stem = array.removesuffix("w") if array.endswith(".w") else f"{array}_"
    return f"{stem}lora_a", f"{stem}lora_b"


class JaxWeights(RenamedArrays):
    """LoRA adapters are merged."""

    def __init__(self, arrays: OrbaxArrays, scales: Sequence[float] | None = None) -> None:
        """`scales` are those of the language model's and the expert's attention adapters."""
        super().__init__(arrays, _RULES)
        self._scales = scales
        self.adapted = list(filter(self._has_adapter, self.uses))
        for array in self.adapted:
            for factor in _factors(array):
                del self.shapes[factor]

    def _has_adapter(self, array: str) -> bool:
        if not set(_factors(array)) <= set(self.arrays.names):
            return False
        shape, down, up = map(self.arrays.shape, (array, *_factors(array)))
        require(
            len(shape) > 2 and down == (*shape[:-1], *down[-1:]) and up == (*shape[:-2], *down[-1:], shape[-1]),
            f"The LoRA adapter of {array} in {self.path} is not on that array's last two axes, as openpi's are.",
        )
        return True

    @property
    def heads(self) -> dict[str, dict[str, int]]:
        """The settings that these shapes show, and PyTorch's do not."""
        places = (
            ("vision", "heads", f"{_ATTENTION}.query.bias", 1),
            ("language", "key_heads", f"{_LLM}.layers.attn.kv_einsum.w", 2),
        )
        shape, names = self.arrays.shape, self.arrays.names
        return {section: {key: shape(array)[axis]} for section, key, array, axis in places if array in names}

    def announce_adapters(self) -> None:
        """No file has the scale of those in attention, which is alpha / rank. openpi never scales an MLP's."""
        ranks = {
            ("_1." in array): self.arrays.shape(_factors(array)[0])[-1] for array in self.adapted if ".attn." in array
        }
        if ranks and self._scales is None:
            is_usual = all(rank == _USUAL_RANKS[is_expert] for is_expert, rank in ranks.items())
            logger.log(
                logging.INFO if is_usual else logging.WARNING,
                f"{self.path} has LoRA adapters of rank {brief(map(str, sorted({*ranks.values()})))}, and does not "
                "give their alpha. They are merged as if it equals the rank, as in openpi's own configs. Otherwise "
                "set model.jax_lora_scales=[LANGUAGE,EXPERT], each to alpha / rank.",
            )

    def stored(self, array: str, layer: int | None) -> np.ndarray:
        weight = self.arrays.read(array, layer)
        if array not in self.adapted:
            return weight
        down, up = (self.arrays.read(factor, layer).astype(np.float32) for factor in _factors(array))
        if ".attn_vec_einsum" in array:  # openpi sums over the heads between the two factors, and again after them
            up = up.sum(axis=0)
        if ".attn." in array and self._scales:
            up *= self._scales["_1." in array]
        merged = down @ up
        merged += weight
        return merged
