"""Families whose caches, inputs or layers differ from Llama's, in one world of followers."""

import functools

import pytest
import torch
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm.followers import cores
from all_reduce_hbm.followers.caller import Followers
from all_reduce_hbm.integrations.transformers.loading import Loaded
from families import randomised, tiny

from .helpers import CLOSE, PROMPT, plain

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def followers():
    followers = Followers(cores.shares(2), "gloo")
    yield followers
    followers.close()


def read(folder):
    return Loaded(ar.from_pretrained(folder), None)


def assert_generates_alike(followers, folder, inputs, **options):
    from all_reduce_hbm.integrations.transformers.followed.model import load

    options |= {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    model = load(followers, functools.partial(read, folder), False).model
    found, expected = (each.generate(inputs, **options) for each in (model, plain(folder)))
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **CLOSE)


CHANGES = {
    **{family: {} for family in ("gpt2", "mistral", "mixtral", "phi3")},
    "lfm2": {"layer_types": ["conv", "full_attention"], "hidden_size": 72},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("family", CHANGES)
def test_a_family_generates_as_the_plain_model(followers, tmp_path, family, options):
    tiny(family, **CHANGES[family]).save_pretrained(tmp_path)
    assert_generates_alike(followers, tmp_path, PROMPT, **options)


def test_a_model_that_takes_an_image(followers, tmp_path):
    from transformers import Gemma3Config

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    eyes = sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = tiny("gemma3_text").config
    config = Gemma3Config(
        text_config=text, vision_config=eyes, mm_tokens_per_image=1, image_token_index=100
    )
    randomised(config).save_pretrained(tmp_path)
    assert_generates_alike(followers, tmp_path, PROMPT, pixel_values=torch.rand(1, 3, 8, 8))
