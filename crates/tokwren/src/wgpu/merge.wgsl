// Joins attention outputs by their log-sum-exps. A workgroup takes one head of one token, and a thread four dimensions.

fn run(workgroup: u32) {
  let token = workgroup / args.heads;
  let head = workgroup % args.heads;
  let first = 4u * thread;
  if first >= args.dim { return; }
  var most = LOWEST;
  var sum = 0.0;
  var values = vec4f();
  for (var part = 0u; part < args.parts; part++) {
    let own = lses_get(at3(args.lses, part, token, head));
    if bitcast<u32>(own) == bitcast<u32>(args.negative_infinity) { continue; }
    let factors = exp(vec2(most, own) - max(most, own));
    values = values * factors.x + outputs_load(at3(args.outputs, part, token, head) + first)[0] * factors.y;
    sum = sum * factors.x + factors.y;
    most = max(most, own);
  }
  out_store(at2(args.out, token, head) + first, args.dim - first, quad(select(values / sum, vec4f(), is_zero(sum))));
  if thread == 0u { lse_set(at2(args.lse, token, head), log_sum(most, sum)); }
}
