"""A LoRA adapter as the PEFT library saves it, merged into its base one tensor at a time."""

import collections
import functools
import numbers
import re
from collections.abc import Mapping

import numpy as np

from paddle_embodied.checkpoint.weights import Change, Weights, weights_in
from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.core.hub import Folder, is_hub_name, open_folder
from paddle_embodied.layouts.keys import Fields
from paddle_embodied.layouts.paths import find

CONFIG = "adapter_config.json"
_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?P<part>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(\.weight)?")
_MERGE_IT = "Merge it with PEFT's `merge_and_unload()`, and save the result"
# The tensors show which layers have adapters, and of what rank. The rest concerns only training.
_SETTLED = """
    r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias lora_bias
    use_dora lora_dropout inference_mode task_type auto_mapping peft_version megatron_core qalora_group_size eva_config
    runtime_config ensure_weight_tying
"""
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other ways to start an adapter also change its base


def base_of(folder: Folder, given: str | None) -> Folder:
    """The folder with the weights that the adapter was trained on. `given` is the user's `model.adapter_base`."""
    if given:
        return open_folder(given, "model.adapter_base")[0]
    config = Fields.of(folder, CONFIG)
    name, revision = config.take_as("base_model_name_or_path", str), config.take_as("revision", str)
    advice = "Set model.adapter_base to the path or hub name of the policy that it was trained from."
    require(name, f"{folder} holds a LoRA adapter, and does not name its base. {advice}")
    location = find(folder, name, "model*.safetensors")
    if revision and is_hub_name(location) and "@" not in location:
        location = f"{location}@{revision}"
    try:
        return open_folder(location, "base")[0]
    except UserError as error:
        raise UserError(f"{folder} holds a LoRA adapter. {error} {advice}") from None


class AdaptedWeights(Weights):
    """The base's tensors, and what the adapter changes in them. The two may use different names for one tensor."""

    def __init__(self, base: Weights, folder: Folder) -> None:
        config = Fields.of(folder, CONFIG)
        self._alpha = config.take_as("lora_alpha", numbers.Real, 8)
        self._alphas: Mapping[str, float] = config.take_as("alpha_pattern", dict, {})
        self._is_stabilised = config.take("use_rslora", False)
        _require_plain_lora(config)
        file = "adapter_model.bin" if folder.has("adapter_model.bin") else "adapter_model.safetensors"
        self.base, self._adapter, self.path = base, weights_in(folder, file), f"{folder}, with its base {base.path},"
        self._whole: dict[str, str] = {}  # the tensors that were trained in full
        layers: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for stored in self._adapter.shapes:
            name = stored.removeprefix("base_model.model.").replace("_orig_mod.", "")
            if factor := _FACTOR.fullmatch(name):
                layers[factor["layer"]][factor["part"]] = stored
            else:
                self._whole[name.replace(".base_layer.", ".")] = stored
        self.shapes = base.shapes | {name: self._adapter.shapes[stored] for name, stored in self._whole.items()}
        self.changes = {name: Change(self.shapes[name], functools.partial(self._replace, name)) for name in self._whole}
        for layer, parts in layers.items():
            self.changes |= self._changes_of(layer, parts)

    def read(self, name: str) -> np.ndarray:
        return self._adapter.read(self._whole[name]) if name in self._whole else self.base.read(name)

    def _replace(self, name: str, tensor: np.ndarray) -> np.ndarray:
        return self.read(name).astype(np.float32) if name in self._whole else tensor

    def _changes_of(self, layer: str, parts: Mapping[str, str]) -> dict[str, Change]:
        is_table = "embedding_A" in parts
        pair = [
            parts.get(part, "") for part in (("embedding_A", "embedding_B") if is_table else ("A.weight", "B.weight"))
        ]
        down, up = (self._adapter.shapes.get(stored, ()) for stored in pair)
        is_whole = len(down) > 1 and len(up) > 1 and 0 < down[0] == up[1]
        require(is_whole, f"{self._adapter.path} lacks a matching pair of factors for {layer}. Download it again.")
        named = (alpha for pattern, alpha in self._alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        scale = next(named, self._alpha) / down[0] ** (0.5 if self._is_stabilised else 1)

        def factor(stored: str) -> np.ndarray:
            return self._adapter.read(stored).astype(np.float32)

        def merged_weight(weight: np.ndarray) -> np.ndarray:
            weight = self._replace(f"{layer}.weight", weight)
            update = factor(pair[1]).reshape(up[0], -1) @ factor(pair[0]).reshape(down[0], -1)
            rows = (weight.T if is_table else weight).reshape(update.shape) + scale * update  # one for each output
            if "magnitude_vector" in parts:  # DoRA learns each row's length apart from its direction
                rows *= factor(parts["magnitude_vector"]).reshape(-1, 1) / np.linalg.norm(rows, axis=1, keepdims=True)
            return rows.T if is_table else rows.reshape(weight.shape)

        def merged_bias(bias: np.ndarray) -> np.ndarray:
            return self._replace(f"{layer}.bias", bias) + scale * factor(parts["B.bias"])

        changes = {f"{layer}.weight": Change((down[1], up[0]) if is_table else (up[0], *down[1:]), merged_weight)}
        return changes | ({f"{layer}.bias": Change(up[:1], merged_bias)} if "B.bias" in parts else {})


def _require_plain_lora(config: Fields) -> None:
    """PEFT gains a variant with almost every release, and each is switched off by an empty value."""
    if (kind := config.take("peft_type", "LORA")) != "LORA":
        raise config.refusal("peft_type", kind, f"only LoRA is read. {_MERGE_IT}")
    if (start := config.take("init_lora_weights", True)) not in _LEAVE_THE_BASE:
        raise config.refusal("init_lora_weights", start, f"it changes the base too. {_MERGE_IT}")
    config.ignore("base_model_name_or_path", "revision", *_SETTLED.split())
    variants = [key for key, value in config.take_rest().items() if value]
    require(not variants, f"{config.where} sets {brief(variants)}, which is not supported. {_MERGE_IT}.")
