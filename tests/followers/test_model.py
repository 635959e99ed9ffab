"""A model whose ranks follow this process, beside the plain model."""

import copy
import os
import pickle
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import tiny, tokens, with_lora

from .helpers import CLOSE, PROMPT, children, followers_of, plain, word_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    tiny("llama").save_pretrained(path)  # Its heads, features and words divide unevenly.
    return path


@pytest.fixture(scope="module")
def whole(folder):
    return plain(folder)


@pytest.fixture(scope="module")
def model(folder):
    model = ar.from_pretrained(folder, processes=2)
    yield model
    followers_of(model).close()


@pytest.fixture(autouse=True)
def still_works(model, whole):
    """Whatever a test has done, the model answers the next request."""
    yield
    assert_close(model(tokens(1)).logits, whole(tokens(1)).logits, **CLOSE)


def test_it_looks_like_the_plain_model(model, whole):
    assert isinstance(model, type(whole))
    assert (model.device, model.dtype, model.training) == (whole.device, whole.dtype, False)
    assert model.num_parameters() == whole.num_parameters()
    assert repr(model) == repr(whole)
    assert model.to("cpu").float().eval().requires_grad_(False) is model


def test_the_sums_take_shared_memory_and_the_caller_has_no_group(model):
    assert {route for route, count in followers_of(model).call(ar.stats).items() if count} == {
        "shm"
    }
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    "options",
    [
        {"labels": tokens(3)},
        {"attention_mask": (tokens(4) > 20).long().sort().values},
        {"logits_to_keep": 2, "return_dict": False},
    ],
    ids=["labels", "mask", "tuple"],
)
def test_the_forward(model, whole, options):
    found, expected = (each(tokens(0), use_cache=False, **options) for each in (model, whole))
    assert type(found) is type(expected)
    assert_close(found, expected, **CLOSE)


def test_hidden_states_and_attention_maps_are_whole(model, folder):
    options = {"output_hidden_states": True, "output_attentions": True, "use_cache": False}
    expected = plain(folder, attn_implementation="eager")(tokens(0), **options)
    model.set_attn_implementation("eager")
    try:
        assert_close(model(tokens(0), **options), expected, **CLOSE)
    finally:
        model.set_attn_implementation("sdpa")


def test_the_embedding_the_base_model_and_the_head_can_be_called(model, whole):
    embedded = model.get_input_embeddings()(tokens(0))
    hidden = model.model(inputs_embeds=embedded).last_hidden_state
    assert_close(model.lm_head(hidden), whole(tokens(0)).logits, **CLOSE)


def test_the_ranks_follow_the_config(model, monkeypatch):
    monkeypatch.setattr(model.config, "use_cache", False)
    assert model(tokens(0)).cache is None


def test_the_ranks_follow_autocast(model):
    with torch.autocast("cpu"):
        assert model(tokens(0)).logits.dtype == torch.bfloat16


GENERATING = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 20, "num_return_sequences": 3},
    "beams": {"num_beams": 3},
    "static": {"cache_implementation": "static"},
    "chunks": {"cache_implementation": "static", "prefill_chunk_size": 4},
    "lookup": {"prompt_lookup_num_tokens": 3},
    "uncached": {"use_cache": False},
}


@pytest.mark.parametrize("way", GENERATING)
def test_generate(model, whole, way):
    results = []
    for each in (model, whole):
        torch.manual_seed(0)
        results.append(each.generate(PROMPT, max_new_tokens=8, **GENERATING[way]))
    assert torch.equal(*results)


def test_it_takes_an_assistant_and_can_be_one(model, whole):
    expected = whole.generate(PROMPT, max_new_tokens=8)
    assert torch.equal(model.generate(PROMPT, max_new_tokens=8, assistant_model=whole), expected)
    assert torch.equal(whole.generate(PROMPT, max_new_tokens=8, assistant_model=model), expected)


def test_callbacks_run_in_the_caller_and_need_no_pickle(model):
    lock, streamed = threading.Lock(), []

    class Streamer:
        put, end = streamed.append, lock.acquire

    def only_seven(ids, scores):
        return scores.index_fill(1, torch.tensor([7]), 1e9)

    found = model.generate(
        PROMPT,
        max_new_tokens=9,
        streamer=Streamer(),
        logits_processor=[only_seven],
        stopping_criteria=[lambda ids, scores, **_: torch.tensor([len(streamed) > 2])],
    )
    assert found[0, PROMPT.shape[1] :].tolist() == [7, 7, 7] == [int(x) for x in streamed[1:]]
    assert lock.locked()


def test_a_pipeline(model, whole):
    from transformers import pipeline

    found, expected = (
        pipeline("text-generation", model=each, tokenizer=word_tokenizer())(
            "w3 w4", max_new_tokens=5, do_sample=False
        )
        for each in (model, whole)
    )
    assert found == expected


def test_save_pretrained(model, whole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model.generation_config, "max_new_tokens", 17)
    model.save_pretrained("saved")
    saved = plain(tmp_path / "saved")
    assert_close(saved.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert saved.generation_config.max_new_tokens == 17


def test_a_cache_passes_from_call_to_call(model, whole):
    @torch.no_grad()
    def use(model):
        cache = model(tokens(0)).cache
        assert model(tokens(1, 1), cache=cache).cache is cache
        kept = copy.deepcopy(cache)
        cache.crop(-3)
        cache.reorder_cache(torch.tensor([1, 0]))
        logits = [model(tokens(2, 2), cache=each).logits for each in (cache, kept)]
        return logits, cache.get_seq_length(), kept.get_seq_length(), len(cache)

    assert_close(use(model), use(whole), **CLOSE)


@pytest.mark.parametrize("static", [False, True])
def test_a_chat_keeps_the_callers_own_cache(model, whole, static):
    from transformers import DynamicCache, StaticCache

    def chat(model):
        cache = StaticCache(model.config, 32) if static else DynamicCache()
        first = model.generate(PROMPT, cache=cache, max_new_tokens=3)
        second = model.generate(torch.cat([first, PROMPT], 1), cache=cache, max_new_tokens=3)
        return second.tolist(), int(cache.get_seq_length())

    assert chat(model) == chat(whole)


def count_held():
    from all_reduce_hbm.followers import follower

    return len(follower.held)


def test_the_ranks_free_a_cache_that_the_caller_has_dropped(model):
    before = followers_of(model).call(count_held)
    cache = model(tokens(0)).cache
    model.generate(PROMPT, max_new_tokens=2)
    assert followers_of(model).call(count_held) == before + 1
    del cache
    assert followers_of(model).call(count_held) == before


def test_threads_take_turns(model, whole):
    def answer(model, seed):
        return model.generate(tokens(seed), max_new_tokens=6).tolist()

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(answer, [model] * 8, range(8)))
    assert found == [answer(whole, seed) for seed in range(8)]


BAD_REQUESTS = {
    "token": lambda model: model(torch.tensor([[101]])),
    "dtype": lambda model: model(torch.ones(1, 2)),
    "nothing": lambda model: model(),
    "labels": lambda model: model(tokens(0), labels=tokens(0, 3)),
    "mask": lambda model: model(tokens(0), attention_mask=torch.zeros(2, 1, 4, 4)),
    "batch": lambda model: model(PROMPT, cache=model(tokens(0)).cache),
    "option": lambda model: model.generate(PROMPT, max_tokens=3),
    "crop": lambda model: model(PROMPT).cache.crop("all"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_raises_what_the_plain_model_does(model, whole, name):
    with pytest.raises((IndexError, RuntimeError, TypeError, ValueError)) as expected:
        BAD_REQUESTS[name](whole)
    with pytest.raises(expected.type) as found:
        BAD_REQUESTS[name](model)
    assert found.type is expected.type


def test_an_argument_that_cannot_be_sent_raises(model):
    with pytest.raises(TypeError, match="pickle"):
        model(PROMPT, lock=threading.Lock())


def test_ctrl_c_at_any_moment(model, whole):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    expected = whole.generate(PROMPT, max_new_tokens=2)
    for delay in range(1, 60, 3):
        with pytest.raises(KeyboardInterrupt), torch.no_grad():  # noqa: PT012
            threading.Timer(delay / 1000, os.kill, [os.getpid(), signal.SIGINT]).start()
            while True:
                model.generate(tokens(delay, 200), max_new_tokens=500)
        assert torch.equal(model.generate(PROMPT, max_new_tokens=2), expected)


def test_an_idle_model_uses_no_cpu(model):
    def used():
        return [sum(each.cpu_times()[:2]) for each in children(model)]

    time.sleep(0.3)
    before = used()
    time.sleep(1)
    assert used() == pytest.approx(before, abs=0.02)


def query(model):
    return model.model.layers[0].self_attn.q_proj


NOT_FOLLOWED = {
    "train": lambda m: m.train(),
    "backward": lambda m: m(PROMPT, labels=PROMPT).loss.backward(),
    "requires_grad": lambda m: m.requires_grad_(),
    "checkpointing": lambda m: m.gradient_checkpointing_enable(),
    "hook": lambda m: m.model.layers[0].register_forward_hook(print),
    "pre-hook": lambda m: query(m).register_forward_pre_hook(print),
    "backward hook": lambda m: query(m).register_full_backward_hook(print),
    "own forward": lambda m: setattr(query(m), "forward", print),
    "attribute": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 2.0),
    "loss": lambda m: setattr(m, "loss_function", print),
    "edit": lambda m: query(m).weight.zero_(),
    "edit data": lambda m: query(m).weight.data.mul_(2),
    "set data": lambda m: setattr(query(m).weight, "data", torch.zeros(72, 72)),
    "edit a row": lambda m: m.lm_head.weight.__setitem__(0, 0),
    "edit a buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
    "init": lambda m: nn.init.normal_(query(m).weight),
    "new weight": lambda m: setattr(query(m), "weight", nn.Parameter(torch.zeros(72, 72))),
    "read": lambda m: query(m).weight.sum(),
    "state_dict": lambda m: m.state_dict(),
    "load_state_dict": lambda m: m.load_state_dict(tiny("llama").state_dict()),
    "new module": lambda m: setattr(m, "lm_head", nn.Identity()),
    "drop a layer": lambda m: m.model.layers.pop(0),
    "add a layer": lambda m: m.model.layers.insert(0, nn.Identity()),
    "a layer alone": lambda m: query(m)(torch.zeros(72)),
    "prune": lambda m: prune.l1_unstructured(query(m), "weight", 0.5),
    "parametrize": lambda m: parametrize.register_parametrization(query(m), "weight", nn.Tanh()),
    "resize": lambda m: m.resize_token_embeddings(128),
    "lora": with_lora,
    "adapter": lambda m: m.load_adapter("elsewhere"),
    "dtype": lambda m: m.to(torch.bfloat16),
    "half": lambda m: m.half(),
    "device": lambda m: m.to("meta"),
    "copy": copy.deepcopy,
    "a cache's keys": lambda m: m(PROMPT).cache.layers[0].keys,
    "a cache's items": lambda m: [*m(PROMPT).cache],
    "a cache's pickle": lambda m: pickle.dumps(m(PROMPT).cache),
    "a filled cache": lambda m: m(PROMPT, cache=tiny("llama")(PROMPT).cache),
    "a cache elsewhere": lambda m: tiny("llama")(PROMPT, cache=m(PROMPT).cache),
}


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_what_the_ranks_cannot_follow_says_to_use_torchrun(model, name):
    with pytest.raises(RuntimeError, match="start the program with torchrun"):
        NOT_FOLLOWED[name](model)


def test_trainer_says_to_use_torchrun(model, tmp_path):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": PROMPT[0], "labels": PROMPT[0]}]
    with pytest.raises(RuntimeError, match="start the program with torchrun"):
        Trainer(model, TrainingArguments(tmp_path, use_cpu=True), train_dataset=data).train()


def test_a_forked_child_is_refused_and_does_no_harm(model):
    if not (child := os.fork()):
        try:
            model(PROMPT)
        except RuntimeError as error:
            followers_of(model).close()
            os._exit("forked child" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_each_rank_has_its_own_cores_and_as_many_threads(model):
    allowed = os.sched_getaffinity(0)
    first, second = (set(each.cpu_affinity()) for each in children(model))
    assert first | second <= allowed
    assert first.isdisjoint(second) or len(allowed) == 1
    assert 1 <= followers_of(model).call(torch.get_num_threads) <= len(first)


def test_no_port_of_a_follower_takes_a_connection(model):

    for child in children(model):
        assert not [each.laddr for each in child.net_connections("unix") if each.laddr]
        for each in child.net_connections("inet"):
            assert each.laddr.ip in ("127.0.0.1", "::1")
            if each.status == "LISTEN":
                with pytest.raises(TimeoutError):
                    socket.create_connection(each.laddr, 0.2)
