"""`generate` on a sharded model, where one rank stops or another thread calls."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from families import pair, tokens
from support import device


def evaluating():
    whole, sharded = pair("llama", num_hidden_layers=1)
    return whole.eval(), sharded.eval().to(device())


def after(length, rows=(True, True)):
    return lambda tokens, scores, **_: (
        torch.tensor(rows).to(tokens.device) & (tokens.shape[1] >= length)
    )


def stops_on_one_rank():
    whole, sharded = evaluating()
    rank, prompt, options = dist.get_rank(), tokens(0), {"max_new_tokens": 5, "pad_token_id": 0}
    for ours, expected in [
        (
            {"stopping_criteria": [after(11 if rank == 0 else 99)]},
            {"stopping_criteria": [after(11)]},
        ),
        ({"stopping_criteria": [after(12)] * rank}, {"stopping_criteria": [after(12)]}),
        ({"max_time": 1e9 if rank else 0.0}, {"max_time": 0.0}),
        ({}, {}),
    ]:
        found = sharded.generate(prompt.to(device()), **options, **ours)
        assert torch.equal(found.cpu(), whole.generate(prompt, **options, **expected))


@pytest.mark.parametrize("route", ["shm", "dist", pytest.param("nki", marks=pytest.mark.slow)])
def test_all_ranks_stop_with_the_first_that_does_and_go_on_to_the_next_request(on, route):
    on(route, 2, stops_on_one_rank)


def stops_beams():
    whole, sharded = evaluating()
    options = {"max_new_tokens": 5, "num_beams": 2}
    ours = sharded.generate(tokens(0), **options, max_time=1e9 if dist.get_rank() else 0.0)
    assert torch.equal(ours, whole.generate(tokens(0), **options, max_time=0.0))


def test_a_beam_search_stops_on_all_ranks_too(on):
    on("shm", 2, stops_beams)


def counts_calls():
    _, sharded = evaluating()

    def calls(count, **options):
        before = ar.stats()["shm"]
        sharded.generate(tokens(0), max_new_tokens=count, **options)
        return ar.stats()["shm"] - before

    calls(1)
    assert calls(4) - calls(3) == 4  # The embedding, two blocks and the head.
    assert calls(4, max_time=1e9) - calls(3, max_time=1e9) == 5


def test_a_step_has_an_exchange_only_if_a_rank_may_stop_alone(on):
    on("shm", 2, counts_calls)


def calls_from_two_threads():
    whole, sharded = evaluating()
    _, other = evaluating()
    errors = []

    def intrude():
        for call in (sharded.generate, sharded, other.generate):
            try:
                call(tokens(1))
            except RuntimeError as error:
                errors.append(str(error))

    def meanwhile(_, scores):
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()
        return scores

    found = [sharded.generate(tokens(0), max_new_tokens=1, logits_processor=[meanwhile])]
    assert len(errors) == 3
    assert all("make the calls from one thread" in error for error in errors)
    thread = threading.Thread(
        target=lambda: found.append(sharded.generate(tokens(0), max_new_tokens=1))
    )
    thread.start()
    thread.join()
    assert [x.tolist() for x in found] == [whole.generate(tokens(0), max_new_tokens=1).tolist()] * 2


def test_a_second_thread_is_refused_at_once_and_the_first_goes_on(on):
    on("shm", 2, calls_from_two_threads)


def races():
    whole, sharded = evaluating()
    expected = [whole.generate(tokens(seed), max_new_tokens=3) for seed in range(3)]

    def request(seed):
        try:
            return sharded.generate(tokens(seed), max_new_tokens=3).equal(expected[seed])
        except (RuntimeError, ValueError) as error:
            return "the calls from one thread" in str(error)

    draw = random.Random(dist.get_rank())
    for _ in range(8):
        with ThreadPoolExecutor(3) as pool:
            futures = []
            for seed in draw.sample(range(3), 3) if draw.random() < 0.3 else range(3):
                futures.append(pool.submit(request, seed))
                time.sleep(draw.choice([0, 0, 0.004, 0.03]))
        assert all(future.result() for future in futures)
        dist.barrier()
        assert sharded.generate(tokens(0), max_new_tokens=3).equal(expected[0])


def test_threads_in_any_order_get_their_tokens_or_an_error_and_the_group_goes_on(on):
    on("shm", 2, races)


def samples_on_a_device():
    _, sharded = evaluating()
    torch.manual_seed(dist.get_rank())
    prompt, count = tokens(0).to(device()), len(torch.neuron.reseeds)
    sharded.generate(prompt, max_new_tokens=2)
    assert len(torch.neuron.reseeds) == count
    return [sharded.generate(prompt, max_new_tokens=4, do_sample=True).tolist() for _ in range(2)]


@pytest.mark.slow
def test_trainium_is_seeded_only_to_sample_and_then_alike_on_all_ranks(on):
    first, second = on("nki", 2, samples_on_a_device)
    assert first == second
    assert first[0] != first[1]


def lacks_a_method():
    from transformers import GenerationMixin

    for name, feature in [
        ("_get_stopping_criteria", "generate"),
        ("generate_batch", "parallelize"),
    ]:
        owner = next(each for each in GenerationMixin.__mro__ if name in vars(each))
        with mock.patch.object(owner, name):
            delattr(owner, name)
            with pytest.raises(RuntimeError, match=f"{feature} needs LlamaForCausalLM.{name}"):
                evaluating()[1].generate(tokens(0))
            setattr(owner, name, None)


def test_a_method_that_transformers_has_renamed_is_an_error(on):
    on("shm", 2, lacks_a_method)
