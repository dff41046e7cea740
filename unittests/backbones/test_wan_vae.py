import re

import numpy as np
import paddle
import pytest

from paddle_embodied.backbones import wan_vae
from paddle_embodied.backbones.wan_vae import (
    DECODER_TENSORS,
    ENCODER_TENSORS,
    Stream,
    WanDecoder,
    WanEncoder,
    vae_tensors,
)
from paddle_embodied.backbones.wan_vae_size import WAN21_VAE, WanVaeSize
from paddle_embodied.core.errors import UserError
from unittests.named_values import normal, pixels
from unittests.parity import Reference, assert_close

REFERENCE = Reference("wan_vae")
PUBLISHED = {"2.1": WAN21_VAE, "2.2": WanVaeSize()}
VIDEO = pixels("video", 2, 13, 32, 48, 3)
pytestmark = pytest.mark.parametrize("version", PUBLISHED)


def loaded(kind, version):
    half = kind(WanVaeSize(version, PUBLISHED[version].channels, width=6, decoder_width=10))
    REFERENCE.load_into(half, vae_tensors(half), f"weights/{version}")
    return half


def latents(version):
    return paddle.to_tensor(normal("latents", 1, 3, 1, 2, PUBLISHED[version].channels))


def test_both_halves_match_diffusers(version, form):
    assert_close(loaded(WanEncoder, version)(paddle.to_tensor(VIDEO)), REFERENCE[f"encoded/{version}"])
    assert_close(loaded(WanDecoder, version)(latents(version)), REFERENCE[f"decoded/{version}"])


@pytest.mark.parametrize("cuts", [[1], [1, 5, 9], [5]])
def test_a_stream_gives_the_whole_clips_latents(version, cuts):
    encoder, stream = loaded(WanEncoder, version), Stream()
    pieces = [encoder(paddle.to_tensor(piece / np.float32(127.5) - 1), stream) for piece in np.split(VIDEO, cuts, 1)]
    assert_close(paddle.concat(pieces, axis=1), REFERENCE[f"encoded/{version}"])


def test_clips_too_large_for_one_piece(version, monkeypatch):
    monkeypatch.setattr(wan_vae, "_PIECE", 1)
    assert_close(loaded(WanEncoder, version)(paddle.to_tensor(VIDEO)), REFERENCE[f"encoded/{version}"])
    assert_close(loaded(WanDecoder, version)(latents(version)), REFERENCE[f"decoded/{version}"])


def test_every_published_name_and_shape(version):
    found, original = {}, set()
    for kind, pattern in ((WanEncoder, ENCODER_TENSORS), (WanDecoder, DECODER_TENSORS)):
        with paddle.LazyGuard():
            half = kind(PUBLISHED[version])
        tensors = vae_tensors(half).values()
        assert all(re.fullmatch(pattern, name) for item in tensors for name in item.names)
        found |= {item.names[0]: list(item.shape) for item in tensors}
        original |= {item.names[0] for item in vae_tensors(half, original=True).values()}
    assert found == REFERENCE.facts[f"shapes/{version}"]
    assert len(original) == len(found)
    stage = {"2.1": "decoder.upsamples.7", "2.2": "decoder.upsamples.1.upsamples.3"}[version]
    assert {f"{stage}.time_conv.bias", "encoder.middle.2.residual.6.weight", "conv2.weight"} <= original


@pytest.mark.parametrize(("shape", "message"), [((4, 32, 32), "1, 5, 9"), ((5, 32, 36), "divide by")])
def test_clips_that_do_not_fit(version, shape, message):
    with pytest.raises(UserError, match=message):
        loaded(WanEncoder, version)(paddle.zeros([1, *shape, 3]))
