"""Slow plain-torch stand-ins. Dense decoder models only; no speculative decoding."""

import torch
import torch.nn.functional as F


def _rows(state_rows, starts):
    """Yield (batch row, request-state row, first token, one past last token)."""
    starts = starts.tolist()
    for i, row in enumerate(state_rows.tolist()):
        yield i, row, starts[i], starts[i + 1]


def gather_block_table_cpu(table, out, state_rows, used, _padded):
    for i, row in enumerate(state_rows.tolist()):
        n = int(used[row])
        out[i, :n] = table[row, :n]


def compute_slot_mapping_cpu(table, slots, state_rows, starts, pos, size, enabled, pad):
    slots.fill_(pad)
    if enabled:
        for _, row, a, b in _rows(state_rows, starts):
            slots[a:b] = table[row][pos[a:b] // size].long() * size + pos[a:b] % size


def prepare_prefill_inputs_cpu(ids, _lookahead, state_rows, starts, tokens, prompt_len, done):
    for _, row, a, b in _rows(state_rows, starts):
        at = int(done[row])
        if at < int(prompt_len[row]):
            ids[a:b] = tokens[row, at : at + b - a]


def prepare_pos_seq_lens_cpu(state_rows, starts, done, pos, lengths):
    lengths.zero_()
    for i, row, a, b in _rows(state_rows, starts):
        at = int(done[row])
        pos[a:b] = torch.arange(at, at + b - a)
        lengths[i] = at + b - a


def combine_sampled_and_draft_tokens_cpu(ids, state_rows, last, starts, lengths, prompt_len, *_):
    ends = []
    for i, row, _a, b in _rows(state_rows, starts):
        if lengths[i] > prompt_len[row]:
            ids[b - 1] = int(last[row])
        ends.append(b - 1)
    return torch.tensor(ends, dtype=torch.int64)


def post_update_cpu(state_rows, done, last, counts, sampled, n_new, n_bad, starts, tokens, total):
    for i, row in enumerate(state_rows.tolist()):
        if row < 0:
            continue
        for token in sampled[i, : int(n_new[i])].tolist():
            tokens[row, int(total[row])] = last[row] = token
            total[row] += 1
            if counts is not None:
                counts[row, token] += 1
        fed = 0 if starts is None else int(starts[i + 1] - starts[i])
        done[row] += fed - int(n_bad[i])


def gumbel_sample_cpu(logits, state_rows, temperature, seeds, pos, divide, *_):
    picks = logits.argmax(-1)
    for i, row in enumerate(state_rows.tolist()):
        t = float(temperature[row])
        if t > 0:  # seeded, so that every rank picks the same token
            rng = torch.Generator().manual_seed((int(seeds[row]) + int(pos[i])) % 2**63)
            weights = (logits[i].float() / (t if divide else 1)).softmax(-1)
            picks[i] = torch.multinomial(weights, 1, generator=rng)
    return picks


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, k_cache, v_cache, slots, *_, **__):
    keep = (slots >= 0).nonzero().flatten()
    size = k_cache.shape[2]
    block, offset = slots[keep] // size, slots[keep] % size
    k_cache[block, :, offset] = key[keep]
    v_cache[block, :, offset] = value[keep]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    size, starts = key_cache.shape[2], query_start_loc.tolist()
    for i, n in enumerate(seq_lens.tolist()[: len(starts) - 1]):
        a, b = starts[i], starts[i + 1]
        if a == b:
            continue
        blocks = block_table[i, : -(-n // size)].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :n] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, n, dtype=torch.bool).tril(n - (b - a))
        got = F.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), k, v, attn_mask=mask, scale=scale, enable_gqa=True
        )
        output[a:b] = got.transpose(0, 1).reshape(output[a:b].shape)


def install():
    from vllm import _cpu_ops

    for name, fn in globals().items():
        if name.endswith("_cpu") or name.startswith("cpu_att"):
            setattr(_cpu_ops, name, fn)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
