"""Divides a block's layers by whole heads, or by features, from their sizes."""

import re

from torch import nn

from ..core.group import Ranks, members_of
from .layout import Layout, Spans, feature_spans, scaled, split_heads
from .shares import Count, Shares
from .steps import OPENING, Step, refuse

_WIDTH = re.compile(r"(attention_)?head_(dim|size)|d_head")
_HEADS = re.compile(r"(num_|n_?)?(attention_|attn_|query_|q_|local_)?heads?")
_KV_HEADS = re.compile(r"(num_|n_?)?(key_value|kv)_heads?")
_ATTENTION = re.compile(r"(attn|attention)\w*$")


class Misfit(Exception):
    """The sizes are not those of an attention or of an MLP, for the reason in the message."""


def divide(name: str, block: nn.Module, steps: list[Step], ranks: Ranks) -> Shares:
    """Give each of the block's layers its layout, or raise `Misfit` and give none."""
    columns = [step for step in steps if step.kind in OPENING]
    rows = [step for step in steps if step.kind == "row"]
    prefix, total = f"{name}." if name else "", max(step.features for step in rows)
    path = columns[0].name.removeprefix(prefix).rpartition(".")[0]  # Where the head counts are.
    owner, size = block.get_submodule(path), members_of(ranks).size
    numbers = {key: value for key, value in vars(owner).items() if type(value) is int and value > 0}
    widths = [value for key, value in numbers.items() if _WIDTH.fullmatch(key)]
    widths += [total // value for key, value in numbers.items() if _HEADS.fullmatch(key)]
    pieces = {s.name: max(1, s.features // total) if s.kind == "packed" else 1 for s in columns}
    pieces |= {step.name: 1 for step in rows}
    if any(step.features % pieces[step.name] for step in columns):
        raise Misfit("a packed layer does not consist of equal pieces")
    lengths = {step.features // pieces[step.name] for step in columns}
    inner = {step.features for step in rows}
    shares = Shares(Layout.over(ranks, (), 0), owner=path)

    if not widths:
        attends = sum(pieces[step.name] for step in columns) > 2 * len(rows)
        if attends or hasattr(owner, "is_causal") or _ATTENTION.search(name):
            raise Misfit("it attends, but has no attribute such as head_dim or num_heads")
        if lengths != inner:
            raise Misfit(_sizes(lengths, inner))
        if min(inner) < size:
            refuse(name, f"its {min(inner)} features are too few for {size} ranks")
        spans = {length: feature_spans(length, size) for length in inner}
    else:
        width, is_grouped = widths[0], columns[0].kind == "grouped"
        if is_grouped:  # For each KV head, the layer gives its queries, its key and its value.
            kv_total = (max(lengths) - total) // 2
            fits = len(columns) == 1
        else:
            kv_total = min(*lengths, total // numbers.get("num_key_value_groups", 1))
            fits = total in lengths and lengths <= {total, kv_total}
        if not (fits and len(inner) == 1 and 0 < width <= kv_total):
            raise Misfit(_sizes(lengths, inner))
        if kv_total % width or total % kv_total:
            raise Misfit(f"its layers do not hold whole heads of {width} features")
        if total // width < size:
            refuse(name, f"its {total // width} heads are too few for {size} ranks")
        if is_grouped and kv_total // width < size:
            raise Misfit("ranks would share a KV head, which its fused layer cannot give them")
        queries, keys = split_heads(total // width, kv_total // width, size)
        spans = {kv_total: scaled(keys, width), total: scaled(queries, width)}
        spans[total + 2 * kv_total] = scaled(keys, (total // kv_total + 2) * width)
        shares.heads, shares.kv_heads = Layout.over(ranks, queries, 1), Layout.over(ranks, keys, 1)
        shares.counts = _counts(numbers, queries, keys, width)

    for step in (*columns, *rows):
        packed = pieces[step.name]
        layout = Layout.over(ranks, spans[step.features // packed], step.dim, packed)
        step.layouts = {"weight": layout}
    return shares


def _sizes(columns: set[int], rows: set[int]) -> str:
    return f"its column layers give {sorted(columns)} features, but its rows take {sorted(rows)}"


def _counts(numbers: dict[str, int], queries: Spans, keys: Spans, width: int) -> list[Count]:
    """Each rank's value of the attributes in `numbers` that depend on the number of heads."""
    heads, kv_heads = (tuple(stop - start for start, stop in spans) for spans in (queries, keys))
    own = dict.fromkeys(("split_size", "all_head_size"), tuple(width * count for count in heads))
    own["num_key_value_groups"] = tuple(q // kv for q, kv in zip(heads, kv_heads, strict=True))
    own |= {name: heads for name in numbers if _HEADS.fullmatch(name)}
    own |= {name: kv_heads for name in numbers if _KV_HEADS.fullmatch(name)}
    return [
        Count(name, by_rank)
        for name, by_rank in own.items()
        if name in numbers and set(by_rank) != {numbers[name]}
    ]
