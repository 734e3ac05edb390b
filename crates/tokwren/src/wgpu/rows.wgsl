// Embedding and RMS norm, a workgroup to a row. Of a table, `x` is the entries from `args.first_entry` on.
#include reduce

fn run(token: u32) {
  var entry = token;
  if ids_GIVEN { entry = u32(ids_int(at(args.ids, token))); }
  let known = entry - args.first_entry < args.entries;
  // The first piece of a table writes the zeros.
  if !known && (entry < args.all_entries || args.first_entry > 0u) { return; }
  let row = at(args.x, select(0u, entry - args.first_entry, known));

  var factor = args.scale;
  if gain_GIVEN {
    var squares = 0.0;
    for (var column = 4u * thread; column < args.width; column += 4u * THREADS) {
      let x = select(vec4f(), x_load(row + column)[0], column + QUAD < vec4(args.width));
      squares += dot(x, x);
    }
    factor *= inverseSqrt(sum_over(squares, 1u, THREADS) / f32(args.width) + args.epsilon);
  }
  for (var column = 4u * thread; column < args.width; column += 4u * THREADS) {
    var values = select(vec4f(), x_load(row + column)[0] * factor, known);
    if gain_GIVEN { values *= gain_load(args.gain.offset + column)[0]; }
    out_store(at(args.out, token) + column, args.width - column, quad(values));
  }
}
