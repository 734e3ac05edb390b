// How steps.wgsl puts queries, keys and values into `operands`, each fitted to f16 by a power of two of its own.
//
// Constants
//   MOST_LOADS   the greater of KEY_LOADS and VALUE_LOADS
#include attention/tiles/tile
#include runtime/matrices/fragments

const LINE_STRIDE = VALUES * LINE_LANES * MOST_LOADS + OPERAND_GAP;

// A thread's share of a line, with zeros after what it has loaded.
alias Line = array<Values, MOST_LOADS>;

fn query_line(row: Row) -> Line {
  var line: Line;
  @unroll for load in KEY_LOADS { line[load] = load_query(row.token, row.head, loaded_dimension(load)); }
  return line;
}

fn key_line(loaded: Loaded) -> Line {
  var line: Line;
  @unroll for load in KEY_LOADS { line[load] = k_widen(loaded.key[load]); }
  return line;
}

fn value_line(loaded: Loaded) -> Line {
  var line: Line;
  @unroll for load in VALUE_LOADS { line[load] = v_widen(loaded.value[load]); }
  return line;
}

fn leads_line() -> bool { return thread % LINE_LANES == 0u; }

fn exponent_of(line: Line) -> i32 {
  var magnitude = 0.0;
  @unroll for load in MOST_LOADS { magnitude = max(magnitude, largest_magnitude(line[load])); }
  return fitting_exponent(team_max(magnitude, LINE_LANES));
}

fn put_line(turn: u32, line: Line, exponent: i32) {
  @unroll for load in MOST_LOADS {
    put_operands(loaded_line(turn) * LINE_STRIDE + loaded_dimension(load), line[load] * power_of_two(-exponent));
  }
}
