// Products of many slots. A workgroup takes 128 rows for GROUP slots, and a thread eight rows for EACH of them. Sixteen
// columns at a time pass through workgroup memory as f32, while the next sixteen are on their way.
#include product

// By quad of columns. Row r of octet o is at 16r + o, so that neighbouring threads read neighbouring rows.
var<workgroup> weight_tile: array<array<vec4f, 128>, 4>;
var<workgroup> input_tile: array<array<vec4f, GROUP>, 4>;

fn run(workgroup: u32) {
  let group = group_of(workgroup / args.row_tiles);
  if !is_here(group) { return; }
  let first_octet = workgroup % args.row_tiles * 16u;
  let expert = select(0u, group.expert - args.first_expert, is_known(group));
  prepare_codes();

  // A thread loads eight columns of one row, and of one member.
  let loaded = thread / 2u;
  let half = thread % 2u;
  let loaded_octet = min(first_octet + loaded % 16u, (args.rows - 1u) / 8u);
  let inputs = inputs_of(group, loaded);
  var weights = fetch_row(expert, loaded_octet, loaded / 16u, readable(8u * half));
  var x = x_fetch(inputs + readable(8u * half));
  var gain = fetch_gain(8u * half);

  var sums: array<Values, EACH>;
  var squares = 0.0;
  for (var first = 0u; first < select(0u, args.columns, is_known(group)); first += 16u) {
    let column = first + 8u * half;
    let row = decode(weights, left_at(column)) * scale_of(weights);
    let member = widen_inputs(x, gain, left_at(column), &squares);
    @unroll for i in 2 {
      weight_tile[2u * half + i][loaded] = row[i];
      if loaded < GROUP { input_tile[2u * half + i][loaded] = member[i]; }
    }
    workgroupBarrier();
    weights = fetch_row(expert, loaded_octet, loaded / 16u, readable(column + 16u));
    x = x_fetch(inputs + readable(column + 16u));
    gain = fetch_gain(column + 16u);

    for (var columns = 0u; columns < 4u; columns++) {
      var rows: array<mat4x4f, 2>;
      @unroll for r in 8 { rows[r / 4][r % 4] = weight_tile[columns][16u * r + thread % 16u]; }
      @unroll for each in EACH {
        let values = input_tile[columns][16u * each + thread / 16u];
        @unroll for i in 2 { sums[each][i] = add_product(sums[each][i], transpose(rows[i]), values); }
      }
    }
    workgroupBarrier();
  }

  if loaded < GROUP { input_tile[half][loaded] = vec4(squares); }
  workgroupBarrier();
  // Shifting the sums down keeps them in registers, with one copy of the code that writes.
  for (var member = thread / 16u; member < GROUP; member += 16u) {
    write_member(group, member, first_octet + thread % 16u, sums[0], input_tile[0][member].x + input_tile[1][member].x);
    @unroll for each in EACH { sums[each] = sums[min(each + 1u, EACH - 1u)]; }
  }
}
