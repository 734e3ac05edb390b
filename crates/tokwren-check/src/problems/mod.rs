//! A problem is one call of an op: its inputs on the host, how it is run, and the f64 reference for its outputs.

pub mod attention;
pub mod cache;
pub mod merge;
pub mod moe;
pub mod product;
pub mod projection;
pub mod rows;
pub mod sample;
pub mod softmax;
pub mod top_k;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::ensure;
use fastrand::Rng;
use tokwren::{Backend, Need, Result, View, ViewMut, Weights, Workspace};

use crate::{
    array::{Array, pick},
    matrix::Matrix,
    placed::{Layout, Placed},
};

/// Inputs by the names of the op's arguments.
pub type Arrays = BTreeMap<&'static str, Array>;

pub trait Problem: Sync {
    fn inputs(&self) -> &Arrays;

    fn matrices(&self) -> &[Matrix] {
        &[]
    }

    /// What the outputs hold before the call.
    fn outputs(&self) -> Vec<Array>;

    fn need(&self) -> Option<Need> {
        None
    }

    fn run<B: Backend>(&self, call: Call<B>) -> Result<()>;

    fn verify(&self, outputs: &[Array]) -> anyhow::Result<()>;
}

/// A problem's inputs in a back end's memory.
pub struct Inputs<B: Backend>(pub BTreeMap<&'static str, Arc<Placed<B>>>);

impl<B: Backend> Inputs<B> {
    pub fn place(
        backend: &B,
        arrays: &Arrays,
        mut layout: impl FnMut(&str, &mut Rng) -> Layout,
        rng: &mut Rng,
    ) -> Result<Self> {
        let place = |(&name, array)| Ok((name, Arc::new(Placed::new(backend, array, layout(name, rng), rng)?)));
        arrays.iter().map(place).collect::<Result<_>>().map(Self)
    }

    pub fn optional(&self, name: &str) -> Option<View<'_, B>> {
        self.0.get(name).map(|placed| placed.view())
    }

    pub fn get(&self, name: &str) -> View<'_, B> {
        self.0[name].view()
    }
}

/// Everything that a problem is run with.
pub struct Call<'a, B: Backend> {
    pub backend: &'a B,
    pub inputs: &'a Inputs<B>,
    pub weights: &'a [Weights<'a, B>],
    pub outputs: Outputs<'a, B>,
    pub workspace: &'a mut Workspace<'static, B>,
}

/// The outputs, in the order in which the problem listed them.
pub struct Outputs<'a, B: Backend>(pub std::slice::IterMut<'a, Placed<B>>);

impl<'a, B: Backend> Outputs<'a, B> {
    pub fn optional(&mut self) -> Option<ViewMut<'a, B>> {
        self.0.next().map(Placed::view_mut)
    }

    pub fn take(&mut self) -> ViewMut<'a, B> {
        self.optional().expect("a problem takes the outputs that it listed")
    }
}

/// Runs a problem with each argument in one of `layouts`, and returns its outputs if they are right, their guards are
/// intact, and a second run gives the same bits.
pub fn solve<B: Backend>(
    backend: &B,
    problem: &impl Problem,
    layouts: &[Layout],
    rng: &mut Rng,
) -> anyhow::Result<Vec<Array>> {
    let inputs = Inputs::place(backend, problem.inputs(), |_, rng| pick(rng, layouts), rng)?;
    let mut lenders = Vec::new();
    for matrix in problem.matrices() {
        lenders.push(match (matrix, pick(rng, layouts)) {
            (Matrix::Plain(array), layout) if layout != Layout::RowMajor => {
                Some(Placed::new(backend, array, layout, rng)?)
            }
            _ => None,
        });
    }
    let weights = problem.matrices().iter().zip(&lenders).map(|(matrix, lender)| match lender {
        Some(placed) => Weights::borrow(placed.view()),
        None => matrix.upload(backend),
    });
    let weights = weights.collect::<Result<Vec<_>>>()?;
    let workspace = &mut Workspace::new(backend, problem.need().as_slice())?;

    let mut run = |mut rng: Rng| -> anyhow::Result<Vec<Array>> {
        let place = |array: &Array| Placed::new(backend, array, pick(&mut rng, layouts), &mut rng);
        let mut placed = problem.outputs().iter().map(place).collect::<Result<Vec<_>>>()?;
        problem.run(Call {
            backend,
            inputs: &inputs,
            weights: &weights,
            outputs: Outputs(placed.iter_mut()),
            workspace,
        })?;
        placed.iter().map(|placed| placed.fetch(backend)).collect()
    };
    let outputs = run(rng.clone())?;
    problem.verify(&outputs)?;
    ensure!(
        outputs.iter().zip(run(rng.clone())?).all(|(first, second)| first.bytes == second.bytes),
        "a second run gave other bits"
    );
    Ok(outputs)
}

/// Runs a problem whose result is unspecified, and checks only that its guards are intact.
pub fn run_once<B: Backend>(backend: &B, problem: &impl Problem, rng: &mut Rng) -> anyhow::Result<()> {
    let inputs = Inputs::place(backend, problem.inputs(), |_, _| Layout::RowMajor, rng)?;
    let mut out = [Placed::new(backend, &problem.outputs()[0], Layout::RowMajor, rng)?];
    let workspace = &mut Workspace::new(backend, problem.need().as_slice())?;
    problem.run(Call { backend, inputs: &inputs, weights: &[], outputs: Outputs(out.iter_mut()), workspace })?;
    out[0].fetch(backend).map(drop)
}
