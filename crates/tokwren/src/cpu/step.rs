//! Recorded steps. An op on one token takes microseconds, of which validating it would be a good part, so a step keeps
//! its ops as they were validated. It also knows which weights come next.

use std::{ops::Range, ptr};

use super::{Cpu, read_ahead::is_worth_reading_ahead, simd::prefetch_bytes};
use crate::Result;

pub(super) struct Op {
    run: Box<dyn Fn(&Cpu) + Send + Sync>,
    /// The addresses of the weights that are worth reading ahead, if it has any.
    matrix: Option<Range<usize>>,
}

/// Validated ops, in order.
pub struct Step(pub(super) Vec<Op>);

impl Cpu {
    /// Runs an op, unless a step is being recorded.
    pub(super) fn issue(&self, op: impl Fn(&Cpu) + Send + Sync + 'static) -> Result<()> {
        self.issue_reading(0..0, op)
    }

    /// The same, for an op whose tasks read `matrix` in order.
    pub(super) fn issue_reading(&self, matrix: Range<usize>, op: impl Fn(&Cpu) + Send + Sync + 'static) -> Result<()> {
        if let Some(ops) = &mut *self.recorder.recorded() {
            let matrix = Some(matrix).filter(|matrix| is_worth_reading_ahead(matrix, self.pool.threads()));
            ops.push(Op { run: Box::new(op), matrix });
            return Ok(());
        }
        op(self);
        Ok(())
    }
}

impl Step {
    pub(super) fn replay(&self, cpu: &Cpu) {
        cpu.pool.enter(|| {
            let mut matrices = self.0.iter().filter_map(|op| op.matrix.as_ref());
            let mut show_next = || cpu.pool.read_ahead(matrices.next().unwrap_or(&(0..0)));
            show_next();
            for (index, op) in self.0.iter().enumerate() {
                // A step's weights have pushed its ops out of the caches since the last one.
                if let Some(Op { run, .. }) = self.0.get(index + 1) {
                    prefetch_bytes(ptr::from_ref(&**run).addr(), size_of_val(&**run));
                }
                if op.matrix.is_some() {
                    show_next();
                }
                (op.run)(cpu);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use crate::{Backend, Buffer, Cpu, Recording, Result, View, ViewMut};

    #[test]
    fn a_step_that_fails_is_not_kept_and_later_ops_run_at_once() -> Result<()> {
        let (cpu, recording) = (&Cpu::with_threads(2)?, &mut Recording::default());
        let (from, mut to) = (Buffer::from_slice(cpu, &[7], &[1])?, [0]);
        // SAFETY: none of these steps issues an op.
        unsafe {
            let nested = cpu.replay(recording, || cpu.replay(&mut Recording::default(), || Ok(())));
            assert!(nested.unwrap_err().to_string().contains("already being recorded"));
            assert!(catch_unwind(AssertUnwindSafe(|| cpu.replay(recording, || panic!()))).is_err());
        }
        cpu.copy(from.view(), ViewMut::from_mut_slice(&mut to, &[1])?)?;
        assert_eq!(to, [7]);

        let (from, mut to) = ([8], Buffer::from_slice(cpu, &[0], &[1])?);
        for _ in 0..2 {
            cpu.write(&[0], to.view_mut())?;
            // SAFETY: the step is the same each time, and both arrays outlive the calls.
            unsafe { cpu.replay(recording, || cpu.copy(View::from_slice(&from, &[1])?, to.view_mut()))? };
            let mut copied = [0];
            cpu.read(to.view(), &mut copied)?;
            assert_eq!(copied, from);
        }
        Ok(())
    }
}
