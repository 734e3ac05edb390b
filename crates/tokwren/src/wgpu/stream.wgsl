// A product of up to four slots that reads each weight once. A team of LANES threads takes eight rows, and a thread
// eight columns of them at a time.
#include product
#include reduce

// Whether there are registers to spare for the next weights.
const AHEAD = PACKED || GROUP == 1u;

struct Streamed {
  sums: Values,
  squares: f32,
}

// The whole workgroup calls this, after `prepare_codes`. Each of a team's first lanes gets the sums of one member.
fn stream(group: Group, wanted_octet: u32) -> Streamed {
  let lane = thread % LANES;
  let octet = min(wanted_octet, (args.rows - 1u) / 8u);
  let expert = select(0u, group.expert - args.first_expert, is_known(group));
  var inputs: array<u32, GROUP>;
  @unroll for member in GROUP { inputs[member] = inputs_of(group, member); }

  var sums: array<Values, GROUP>;
  var squares: vec4f;
  var next = fetch_octet(expert, octet, readable(8u * lane));
  for (var column = 8u * lane; column < select(0u, args.columns, is_known(group)); column += 8u * LANES) {
    if !AHEAD { next = fetch_octet(expert, octet, column); }
    let fetched = next;
    if AHEAD { next = fetch_octet(expert, octet, readable(column + 8u * LANES)); }
    let gain = fetch_gain(column);
    let count = select(8, left_at(column), RAGGED);
    var x: array<Values, GROUP>;
    @unroll for member in GROUP {
      var own = squares[member];
      x[member] = widen_inputs(x_fetch(inputs[member] + column), gain, count, &own);
      squares[member] = own;
    }
    @unroll for half in 2 {
      var rows: array<Values, 4>;
      var scales: vec4f;
      @unroll for row in 4 {
        rows[row] = decode(fetched[4 * half + row], count);
        scales[row] = scale_of(fetched[4 * half + row]);
      }
      @unroll for member in GROUP { sums[member][half] = fma(dots(rows, x[member]), scales, sums[member][half]); }
    }
  }

  if gain_GIVEN { squares = sums_over(squares, 1u, LANES); }
  var own: Streamed;
  @unroll for member in GROUP {
    let summed = Values(sums_over(sums[member][0], 1u, LANES), sums_over(sums[member][1], 1u, LANES));
    if lane % GROUP == member { own = Streamed(summed, squares[member]); }
  }
  return own;
}
