"""SigLIP over short clips, as in MEM (arXiv 2603.03596). It has the weights of the plain tower, and no others."""

import paddle
from paddle import Tensor

from paddle_embodied import ops
from paddle_embodied.backbones.siglip import EncoderLayer, SiglipVision
from paddle_embodied.backbones.siglip_clips import Clips
from paddle_embodied.backbones.sizes import SiglipSize
from paddle_embodied.nn.layers import attend, project


class SpaceTimeLayer(EncoderLayer):
    """Each patch first mixes its values with those of its own past. Attention within the frame then reads these."""

    def forward(self, x: Tensor, clips: Clips) -> Tensor:  # type: ignore[override]
        own = self.self_attn
        timed = self.layer_norm1(x + paddle.gather(clips.age_features, clips.ages).astype(x.dtype))
        q, k, v = project(timed, own.q_proj, own.k_proj, own.v_proj, head_size=own.head_size)
        queries, keys, values = (paddle.gather(part, clips.by_patch) for part in (q, k, v))
        mixed = ops.attention(queries, keys, values, clips.patch_ranges)
        x = own.out_proj.added_to(x, attend(q, k, paddle.gather(mixed, clips.by_frame), clips.frame_ranges))
        return self.mlp(self.layer_norm2(x), residual=x)


class SiglipVideo(SiglipVision):
    """Gives the tokens of each clip's last frame."""

    def __init__(self, size: SiglipSize, every: int) -> None:
        super().__init__(size)
        mixing = range(every - 1, size.layers, every)
        for index in mixing:
            self.layers[index] = SpaceTimeLayer(size.width, size.heads, size.mlp)
        self.last_mixing = mixing[-1]

    def encode(self, x: Tensor, clips: Clips) -> Tensor:  # type: ignore[override]
        ranges = clips.frame_ranges
        for index, layer in enumerate(self.layers):
            x = layer(x, clips if isinstance(layer, SpaceTimeLayer) else ranges)
            if index == self.last_mixing:  # nothing reads the earlier frames from here on
                x, ranges = paddle.gather(x, clips.present), clips.present_ranges
        return self.post_layernorm(x)
