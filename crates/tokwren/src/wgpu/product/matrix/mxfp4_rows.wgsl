// Sums a tile of MXFP4 weights. Each row's scales are read first, and the largest tells how to fit the row to f16.
#include product/decoders/mxfp4
#include product/matrix/steps

// The threads that share a row's scales out, and the loads that each has in flight.
const SCALE_LANES = min(LANES, MOST_TEAM_LANES);
const HELD_SCALES = 6u;
// In mxfp4_operands.wgsl a scale makes up for the codes' shortfall, and the largest must still be an f16.
const LARGEST_F16_EXPONENT = 15u;
const FITTED_SCALE = EXPONENT_BIAS + SCALE_BIAS + LARGEST_F16_EXPONENT - SHORTFALL_BITS;

// Of those that this thread reads.
fn largest_scales(source: Source) -> array<vec4u, WEIGHT_LOADS> {
  const TURN = BLOCK * SCALE_LANES;
  var most: array<vec4u, WEIGHT_LOADS>;
  for (var first = BLOCK * (thread % SCALE_LANES); first < args.columns; first += HELD_SCALES * TURN) {
    @unroll for turn in HELD_SCALES {
      @unroll for load in WEIGHT_LOADS {
        let quad = loaded_quad(load) % OCTET_QUADS;
        let loads = fetch_quad(source.expert, source.octet, quad, readable(first + turn * TURN));
        @unroll for row in QUAD { most[load][row] = max(most[load][row], row_of(loads, quad, row).scale); }
      }
    }
  }
  return most;
}

fn sum_tile(sums: ptr<function, OwnSums>, source: Source) {
  let scales = largest_scales(source);
  var exponents: OwnExponents;
  @unroll for load in WEIGHT_LOADS {
    @unroll for row in QUAD {
      let scale = team_max(f32(scales[load][row]), SCALE_LANES);
      exponents[load][row] = max(i32(scale) - i32(FITTED_SCALE), LEAST_EXPONENT);
    }
  }
  sum_columns(sums, source, exponents);
}
