"""Slice arithmetic, for any sizes."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_dsplugin import DSPluginError
from hf_dsplugin.checkpoint.loading import _rectangles
from hf_dsplugin.distributed.mesh import Mesh
from hf_dsplugin.quantization.four_bit import BLOCK, NESTED_BLOCK, FourBit
from hf_dsplugin.sharding.shard import Shard, distinct_widths, shift, split_evenly, split_features, split_heads
from hf_dsplugin.sharding.splitting import fused_heads

PARTS = st.integers(1, 16)


def joined(spans):
    return [index for span in spans for index in span]


@given(st.integers(1, 6), st.integers(1, 5), st.booleans(), st.data())
def test_a_fused_projection_keeps_its_layout_on_each_rank(kv_heads, group, by_group, data):
    def layout(queries, keys):
        labels = [("q", head) for head in queries] + [(kind, head) for kind in "kv" for head in keys]
        return (
            sorted(labels, key=lambda label: label[1] // group if label[0] == "q" else label[1]) if by_group else labels
        )

    heads = kv_heads * group
    parts, whole = data.draw(st.integers(1, heads)), layout(range(heads), range(kv_heads))
    shards = [Shard((len(whole),), 0, fused_heads(heads, kv_heads, parts, by_group), rank) for rank in range(parts)]
    pieces = [shard.cut(torch.arange(len(whole))) for shard in shards]
    for piece, *own in zip(pieces, *split_heads(heads, kv_heads, parts), strict=True):
        assert [whole[index] for index in piece] == layout(*own)
    assert shards[0].join(map(Shard.padded, shards, pieces)).tolist() == list(range(len(whole)))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 3), st.data())
def test_the_loaders_rectangles_are_the_shard(shape, sections, parts, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    length = shape[dim] + parts
    shape[dim] = length * sections
    spans = tuple(shift(split_evenly(length, parts), length * section) for section in range(sections))
    shard, whole = Shard(tuple(shape), dim, spans, data.draw(st.integers(0, parts - 1))), torch.rand(shape)
    local, matrix = torch.zeros(shard.local_shape), whole.view(-1, shape[-1] if len(shape) > 1 else 1)
    for rows, columns, target in _rectangles(shard, local):
        target.copy_(matrix[rows.start : rows.stop, columns.start : columns.stop])
    assert torch.equal(local, shard.cut(whole))


def cut(tensor, shard):
    return tensor[tuple(slice(span.start, span.stop) for span in map(shard.span, range(len(shard.shape))))]


@given(st.integers(0, 500), PARTS)
def test_an_even_split(size, parts):
    spans = split_evenly(size, parts)
    lengths = [len(span) for span in spans]
    assert len(spans) == parts and joined(spans) == list(range(size))
    assert lengths == sorted(lengths, reverse=True) and lengths[0] - lengths[-1] <= 1


@given(st.integers(16, 5000) | st.integers(1, 200).map(lambda tiles: 64 * tiles), PARTS)
def test_features_are_covered_once_and_in_balance(size, parts):
    spans = split_features(size, parts)
    assert len(spans) == parts and joined(spans) == list(range(size)) and all(spans)
    assert max(map(len, spans)) <= 1.25 * size / parts + 1
    if size % (64 * parts) == 0:
        assert {len(span) for span in spans} == {size // parts}


@given(st.integers(1, 12), st.integers(1, 8), st.data())
def test_each_query_head_is_on_one_rank_with_its_kv_head(kv_heads, group, data):
    parts = data.draw(st.integers(1, kv_heads * group))
    queries, keys = split_heads(kv_heads * group, kv_heads, parts)
    assert len(queries) == parts and all(queries) and joined(queries) == list(range(kv_heads * group))
    for own_queries, own_keys in zip(queries, keys, strict=True):
        served, rest = divmod(len(own_queries), len(own_keys))
        assert rest == 0 and [head // group for head in own_queries] == sorted([*own_keys] * served)
    distinct = (span[:width] for span, width in zip(keys, distinct_widths(keys), strict=True))
    assert joined(distinct) == list(range(kv_heads))


@given(st.tuples(st.integers(1, 20), st.integers(1, 20)), st.integers(0, 1), PARTS)
def test_shards_make_up_the_tensor(shape, dim, parts):
    whole = torch.arange(shape[0] * shape[1]).view(shape)
    shards = [Shard(shape, dim, (split_evenly(shape[dim], parts),), rank) for rank in range(parts)]
    pieces = [cut(whole, shard) for shard in shards]
    assert [piece.shape for piece in pieces] == [shard.local_shape for shard in shards]
    assert torch.equal(torch.cat(pieces, dim), whole) and shards[0].is_split == (parts > 1)
    assert Shard(shape).local_shape == shape and not Shard(shape).is_split


@given(st.integers(1, 6), st.integers(1, 6), st.data())
def test_groups_stay_inside_a_node_where_they_fit(tp_size, dp_size, data):
    size = tp_size * dp_size
    nodes = data.draw(st.lists(st.sampled_from("abcd"), min_size=size, max_size=size))
    mesh = Mesh.arrange(nodes, tp_size)
    assert (mesh.tp_size, mesh.dp_size) == (tp_size, dp_size) and sorted(joined(mesh.tp_groups)) == list(range(size))
    assert all(mesh.tp_groups[mesh.dp_rank(rank)][mesh.tp_rank(rank)] == rank for rank in range(size))
    assert mesh.tp_rank(0) == mesh.dp_rank(0) == 0
    inside = sum(len({nodes[rank] for rank in group}) == 1 for group in mesh.tp_groups)
    assert inside == sum(count // tp_size for count in Counter(nodes).values())


def test_ranks_that_make_no_whole_groups_are_refused():
    with pytest.raises(DSPluginError, match="multiple of 2 ranks, but this job has 3"):
        Mesh.arrange("aab", 2)


@given(st.integers(16, 80), st.integers(1, 12), st.integers(0, 1), PARTS, st.booleans())
def test_four_bit_parts_are_the_blocks_that_a_slice_touches(rows, blocks, dim, ranks, double):
    shape = (rows, blocks * BLOCK)
    block_of_value = torch.arange(rows * blocks).view(rows, blocks).repeat_interleave(BLOCK, 1)
    for rank in range(ranks):
        shard = Shard(shape, dim, (split_features(shape[dim], ranks),), rank)
        parts = FourBit("nf4", double, torch.float32).parts(shard)
        touched = cut(block_of_value, shard).unique()
        assert parts["weight"].shard.shape == (rows, shape[1] // 2) and parts["absmax"].shard.shape == (rows, blocks)
        assert torch.equal(cut(block_of_value[:, ::BLOCK], parts["absmax"].shard).flatten(), touched)
        assert torch.equal(cut(block_of_value[:, ::2], parts["weight"].shard).unique(), touched)
        assert parts["weight"].nbytes == len(touched) * BLOCK // 2
        assert parts["absmax"].nbytes == len(touched) * (1 if double else 4)
        if double:
            assert parts["nested_absmax"].shard.local_shape == ((rows * blocks - 1) // NESTED_BLOCK + 1,)


@given(st.integers(1, 4), st.integers(1, 4), st.booleans(), st.data())
def test_any_rows_of_a_fused_weight_can_be_joined_from_their_parts(kv_heads, group, by_group, data):
    parts = data.draw(st.integers(1, kv_heads * group))
    whole = torch.arange((group + 2) * kv_heads)
    start = data.draw(st.integers(0, len(whole) - 1))
    rows = range(start, data.draw(st.integers(start + 1, len(whole))))
    shards = [
        Shard((len(whole),), 0, fused_heads(kv_heads * group, kv_heads, parts, by_group), r) for r in range(parts)
    ]
    pieces = []
    for shard in shards:
        window, own = shard.window(rows)
        pieces.append(shard.cut(whole)[joined(own)])
        assert torch.equal(pieces[-1], window.cut(whole[rows]))
    assert window.join(pieces).tolist() == list(rows)
