// Cache writes and rotation. A thread takes four dimensions of one head of one token: a query, a key or a value. No
// head spans workgroups, so one barrier lets queries be rotated in place.

fn unrotated(is_query: bool, index: u32) -> f32 {
  if is_query { return queries_get(index); }
  return k_new_get(index);
}

// One dimension of the head at `row`.
fn rotated(is_query: bool, row: u32, dimension: u32, position: u32) -> f32 {
  let own = unrotated(is_query, row + dimension);
  if !positions_GIVEN { return own; }
  let second = select(dimension >= args.pairs, dimension % 2u == 1u, INTERLEAVED);
  let pair = select(dimension - select(0u, args.pairs, second), dimension / 2u, INTERLEAVED);
  let other = unrotated(is_query, row + select(pair + select(args.pairs, 0u, second), dimension ^ 1u, INTERLEAVED));
  let sine = sines_get(at(args.sines, position) + pair);
  let turned = own * cosines_get(at(args.cosines, position) + pair) + other * select(-sine, sine, second);
  return select(own, select(args.nan, turned, position < args.table_positions), dimension < 2u * args.pairs);
}

fn run(workgroup: u32) {
  let token = workgroup / args.per_token;
  let place = workgroup % args.per_token * THREADS + thread;
  let head = place / args.lanes;
  let first = place % args.lanes * 4u;
  let is_query = head < args.q_heads;
  let is_key = head - args.q_heads < args.kv_heads;
  let kv_head = head - args.q_heads - select(args.kv_heads, 0u, is_key);
  let present = first < args.dim && (is_query || kv_head < args.kv_heads);
  let slot = slots_int(at(args.slots, token));

  var values: vec4f;
  if present && (is_query || is_key) {
    let row = select(at2(args.k_new, token, kv_head), at2(args.queries, token, head), is_query);
    let position = u32(positions_int(at(args.positions, token)));
    @unroll for i in 4 { values[i] = rotated(is_query, row, first + i, position); }
  } else if present {
    values = v_new_load(at2(args.v_new, token, kv_head) + first)[0];
  }
  storageBarrier();
  if !present { return; }
  if is_query {
    rotated_store(at2(args.rotated, token, head) + first, args.dim - first, quad(values));
    return;
  }

  let page = u32(slot) / args.page_slots;
  let within = u32(slot) % args.page_slots;
  if slot < 0 || page >= args.pages { return; }
  if is_key {
    if k_scale_GIVEN { values /= k_scale_get(at(args.k_scale, kv_head)); }
    let chunk = first / args.key_chunk * args.k.strides.w;
    k_store(at3(args.k, page, kv_head, within) + chunk + first % args.key_chunk, 4u, quad(values));
  } else {
    if v_scale_GIVEN { values /= v_scale_get(at(args.v_scale, kv_head)); }
    v_store(at3(args.v, page, kv_head, within) + first, 4u, quad(values));
  }
}
