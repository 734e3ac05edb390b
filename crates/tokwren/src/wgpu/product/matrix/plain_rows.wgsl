// Sums a tile of plain weights, of which nothing is known beforehand. They are first taken at a scale that suits those
// of real models, and each row's largest is noted on the way. If any row did not fit f16, the workgroup starts again,
// with a scale for each row.
#include product/matrix/steps

// Weights are first divided by two to this power. Then a row fits if its largest is from 2^-12 to 4,094.
const USUAL_EXPONENT = -4;
// Below this, f16's subnormals would leave a row's weights fewer than 16 bits of its largest.
const LEAST_FITTING = 0x1p-8f;

// The bits of each row's largest magnitude, which are in the same order as floats.
var<workgroup> row_magnitudes: array<atomic<u32>, TILE_ROWS>;
var<workgroup> has_misfit: PaddedAtomic;

fn exponent_for(magnitude: f32) -> i32 {
  let usual = magnitude * power_of_two(-USUAL_EXPONENT);
  let fits = is_zero(magnitude) || (LEAST_FITTING <= usual && usual <= LARGEST_F16);
  return select(fitting_exponent(magnitude), USUAL_EXPONENT, fits);
}

// The exponents that fit this thread's rows, from all threads' magnitudes. It notes whether any is not the usual one.
fn fit_rows(magnitudes: OfOwnRows) -> OwnExponents {
  @unroll for load in WEIGHT_LOADS {
    @unroll for row in QUAD { atomicMax(&row_magnitudes[loaded_row(load, row)], bitcast<u32>(magnitudes[load][row])); }
  }
  workgroupBarrier();
  var exponents: OwnExponents;
  @unroll for load in WEIGHT_LOADS {
    @unroll for row in QUAD {
      exponents[load][row] = exponent_for(bitcast<f32>(atomicLoad(&row_magnitudes[loaded_row(load, row)])));
    }
    if any(exponents[load] != vec4(USUAL_EXPONENT)) { atomicStore(&has_misfit[0], 1); }
  }
  workgroupBarrier();
  return exponents;
}

fn sum_tile(sums: ptr<function, OwnSums>, source: Source) {
  // The barriers of the steps come between these and their use.
  if thread < TILE_ROWS { atomicStore(&row_magnitudes[thread], 0u); }
  if thread == 0u { atomicStore(&has_misfit[0], 0); }

  var usual: OwnExponents;
  @unroll for load in WEIGHT_LOADS { usual[load] = vec4(USUAL_EXPONENT); }
  let fitting = fit_rows(sum_columns(sums, source, usual));
  if atomicLoad(&has_misfit[0]) == 0 { return; }

  // A second copy of the steps leaves the first quicker than a loop over both would be.
  *sums = OwnSums();
  sum_columns(sums, source, fitting);
}
