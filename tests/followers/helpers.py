"""What the tests of `processes=` share."""

import time

import psutil
import torch

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
PROMPT = torch.tensor([[5, 9, 100, 5, 9, 3]])


def plain(folder, **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **options)


def followers_of(model):
    return model.link.followers


def children(model):
    return [psutil.Process(each.child.pid) for each in followers_of(model)._server.processes]


def assert_they_end(processes):
    """An orphan stays a zombie until init collects it, which in a container may be never."""
    end = time.monotonic() + 10
    for process in processes:
        try:
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < end, f"{process} still runs"
                time.sleep(0.02)
        except psutil.NoSuchProcess:
            pass


def word_tokenizer():
    """Its words are w0 to w100."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(101)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)
