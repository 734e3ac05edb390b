// Copies bytes, WIDTH to a thread.

fn run(workgroup: u32) {
  let first = (workgroup * THREADS + thread) * WIDTH;
  if first < args.bytes {
    out_put(args.out.offset + first, 0, i32(args.bytes - first), source_fetch(args.source.offset + first));
  }
}
