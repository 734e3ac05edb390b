//! The ops of a decode step allocate nothing on the CPU, on any thread. This file has one test, since it counts the
//! whole process.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokwren::{
    Backend, Buffer, Cpu, DType, Need, Recording, Result, Weights, Workspace,
    ops::{Attention, Moe, Product, Routing, Sample, Softmax, SwiGlu},
};

struct Counting(AtomicUsize);

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATIONS: Counting = Counting(AtomicUsize::new(0));

#[test]
fn a_decode_step_allocates_nothing() -> Result<()> {
    const WIDTH: usize = 512;
    const EXPERTS: usize = 4;
    let cpu = &Cpu::with_threads(3)?;
    let zeros = |dtype, shape: &[usize]| Buffer::zeros(cpu, dtype, shape);
    let experts = |rows: usize| {
        let weights = EXPERTS * rows * WIDTH;
        Weights::from_mxfp4(cpu, &[EXPERTS, rows, WIDTH], &vec![0x21; weights / 2], &vec![120; weights / 32])
    };
    let (gate_up, down, dense) = (experts(2 * WIDTH)?, experts(WIDTH)?, zeros(DType::BF16, &[WIDTH, WIDTH])?);
    let (dense, cache) = (Weights::borrow(dense.view())?, zeros(DType::BF16, &[1, 2, 1000, 64])?);
    let (mut q, mut x) = (zeros(DType::BF16, &[1, WIDTH])?, zeros(DType::F32, &[1, WIDTH])?);
    let (router, seeds) = (zeros(DType::F32, &[1, EXPERTS])?, zeros(DType::U64, &[1])?);
    let (positions, mut id) = (zeros(DType::I32, &[1])?, zeros(DType::I32, &[1])?);
    let needs = [Need::Attention { tokens: 1, q_heads: 8, head_dim: 64 }, Need::Softmax { elements: WIDTH }];
    let workspace = &mut Workspace::new(cpu, &needs)?;

    let mut step = || {
        cpu.product(Product::dense(x.view(), &dense, q.view_mut()), workspace)?;
        let (queries, out) = (q.view().reshape(&[1, 8, 64])?, x.view_mut().reshape(&[1, 8, 64])?);
        cpu.attention(Attention::new(queries, cache.view(), cache.view(), out), workspace)?;
        let routing = Routing::top_k(router.view(), 2);
        cpu.moe(Moe::residual(x.view_mut(), &gate_up, &down, SwiGlu::SILU, routing), workspace)?;
        cpu.softmax(Softmax::in_place(x.view_mut(), 1).log(), workspace)?;
        cpu.sample(Sample::new(x.view(), seeds.view(), positions.view(), id.view_mut()), workspace)
    };
    let (before, recording) = (ALLOCATIONS.0.load(Relaxed), &mut Recording::default());
    for _ in 0..200 {
        // SAFETY: the step is the same each time, and all that it uses outlives the recording.
        unsafe { cpu.replay(recording, &mut step)? };
    }
    // Threads allocate as they start, and so does the first replay. An op that allocated would do so at every step.
    let allocations = ALLOCATIONS.0.load(Relaxed) - before;
    assert!(allocations < 20, "{allocations} allocations");
    Ok(())
}
