"""Plain PyTorch stand-ins for torch.ops._C.*: causal full attention, no speculative decoding."""

import torch
import torch.nn.functional as F


def _rows(query_start_loc, n):
    """For each scheduled token: its row in the batch and its offset in that row's query."""
    starts = query_start_loc[: n + 1].long()
    row = torch.repeat_interleave(torch.arange(n), starts.diff())
    return row, torch.arange(len(row)) - starts[row]


def init_cpu_memory_env(nodes):
    pass


def gather_block_table_cpu(table, out, idx, num_blocks, padded):
    idx = idx.long()
    used = torch.arange(table.shape[1]) < num_blocks[idx, None]
    out[: len(idx)] = table[idx] * used


def compute_slot_mapping_cpu(table, slots, idx, qsl, positions, block_size, enabled, pad):
    slots.fill_(pad)
    if enabled:
        row, _ = _rows(qsl, len(idx))
        pos = positions[: len(row)].long()
        block = table[idx.long()[row], pos // block_size].long()
        slots[: len(row)] = block * block_size + pos % block_size


def prepare_prefill_inputs_cpu(input_ids, lookahead, idx, qsl, all_ids, prefill_len, computed):
    row, offset = _rows(qsl, len(idx))
    req = idx.long()[row]
    at = (computed[req] < prefill_len[req]).nonzero()[:, 0]
    input_ids[at] = all_ids[req[at], computed[req[at]] + offset[at]].to(input_ids.dtype)


def prepare_pos_seq_lens_cpu(idx, qsl, computed, pos, seq_lens):
    n = len(idx)
    row, offset = _rows(qsl, n)
    done = computed[idx.long()]
    seq_lens[:n] = done + qsl[: n + 1].diff()
    seq_lens[n:] = 0
    pos[: len(row)] = done[row] + offset


def combine_sampled_and_draft_tokens_cpu(input_ids, idx, last, qsl, seq_lens, prefill_len, _d, _c, num_logits, _n):
    n, idx = len(idx), idx.long()
    assert num_logits == n, "speculative decoding is not supported"
    at = qsl[1 : n + 1].long() - 1
    decoding = seq_lens[:n] > prefill_len[idx]
    input_ids[at[decoding]] = last[idx[decoding], 0].to(input_ids.dtype)
    return at


def post_update_cpu(idx, computed, last, bin_counts, sampled, num_sampled, num_rejected, qsl, all_ids, total_len):
    n, idx = len(idx), idx.long()
    live = idx >= 0
    got = live & (num_sampled[:n] > 0)
    req, token = idx[got], sampled[:n, 0][got].long()
    last[req, 0] = token
    room = total_len[req] < all_ids.shape[1]
    all_ids[req[room], total_len[req[room]].long()] = token[room].to(all_ids.dtype)
    total_len[req] += 1
    if bin_counts is not None:
        bin_counts[req, token] += 1
    step = (0 if qsl is None else qsl[: n + 1].diff()) - num_rejected[:n]
    computed[idx[live]] += step[live].to(computed.dtype)


def gumbel_sample_cpu(logits, idx, temperature, seeds, positions, apply_temperature, _drafting, _fp64):
    out = logits.argmax(-1)
    temp = temperature[idx.long()]
    rng = torch.Generator()
    for i in temp.nonzero()[:, 0].tolist():
        rng.manual_seed(hash((int(seeds[idx[i]]), int(positions[i]))) & (2**63 - 1))
        cdf = (logits[i].float() / (temp[i] if apply_temperature else 1)).softmax(-1).cumsum(0)
        out[i] = torch.searchsorted(cdf, (1 - torch.rand(1, generator=rng)) * cdf[-1])
    return out


def apply_logit_bias_cpu(logits, idx, pos, n_allow, allow, n_bias, bias_ids, bias, min_lens, n_stop, _r, stop, _c):
    for i, r in enumerate(idx.tolist()):
        row = logits[i]
        if n_allow[r]:
            ids = allow[r, : n_allow[r]].long()
            kept = row[ids]
            row.fill_(-torch.inf)[ids] = kept
        if n_bias[r]:
            row[bias_ids[r, : n_bias[r]].long()] += bias[r, : n_bias[r]]
        if pos[i] + 1 < min_lens[r]:
            row[stop[r, : n_stop[r]].long()] = -torch.inf


def get_scheduler_metadata(*_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    at = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[at] // key_cache.shape[2], slots[at] % key_cache.shape[2]
    key_cache[block, :, offset] = key[at]  # caches: [block, kv head, offset, head dim]
    value_cache[block, :, offset] = value[at]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, out, qsl, seq_lens, scale, causal, alibi, window, table, *_
):
    assert causal and alibi is None and window == -1, "only causal full attention is supported"
    _, kv_heads, block_size, dim = key_cache.shape

    def gather(cache, rows, length):
        blocks = table[rows, : -(-length // block_size)].long()
        return cache[blocks].transpose(1, 2).flatten(2, 3)[:, :, :length]

    q_lens = qsl[: len(seq_lens) + 1].diff()
    for rows in (q_lens == 1).nonzero()[:, 0].split(64):  # decodes, batched
        if len(rows):
            at, length = qsl[rows].long(), int(seq_lens[rows].max())
            mask = (torch.arange(length) < seq_lens[rows, None])[:, None, None]
            q = query[at].view(len(rows), kv_heads, -1, dim)
            k, v = gather(key_cache, rows, length), gather(value_cache, rows, length)
            out[at] = F.scaled_dot_product_attention(q, k, v, mask, scale=scale).flatten(1, 2)
    for i in (q_lens > 1).nonzero()[:, 0].tolist():  # prefills, one by one
        a, b, length = int(qsl[i]), int(qsl[i + 1]), int(seq_lens[i])
        mask = torch.arange(length) <= torch.arange(length - (b - a), length)[:, None]
        k, v = gather(key_cache, [i], length), gather(value_cache, [i], length)
        q = query[a:b].transpose(0, 1)[None]
        out[a:b] = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def install():
    for name, op in list(globals().items()):
        if getattr(op, "__module__", None) == __name__ and name not in ("install", "_rows"):
            setattr(torch.ops._C, name, op)
