// Sums the weighted results of a token's slots, in their order. A thread takes four values.

fn run(workgroup: u32) {
  let token = workgroup / args.per_token;
  let first = 4u * (workgroup % args.per_token * THREADS + thread);
  if first >= args.hidden { return; }
  var sums = vec4f();
  for (var slot = 0u; slot < args.slots; slot++) {
    let weight = weights_get(at2(args.weights, token, slot));
    let weighted = weight * results_load(at2(args.results, token, slot) + first)[0];
    sums += select(vec4f(), weighted, u32(ids_int(at2(args.ids, token, slot))) < args.experts);
  }
  let residual = residual_load(at(args.residual, token) + first)[0];
  out_store(at(args.out, token) + first, args.hidden - first, quad(sums * args.scale + residual));
}
