//! How a model is loaded, and how much it can take at once.

use tokwren::DType;

use crate::{Result, config::Config, error::require, pages::PAGE};

/// A format that weights can be quantised to at load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// The experts, to MXFP4. A model that has none is unchanged.
    Mxfp4,
}

/// The settings of an [`Engine`](crate::Engine). Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Quantising costs accuracy, so there is none by default.
    pub quantize: Option<Quantize>,
    /// The most tokens in one sequence. By default 8,192, or the model's own limit if that is lower.
    pub context: Option<usize>,
    /// The dtype of the KV cache, and of the activations unless it is 8-bit. bf16 by default.
    pub kv_dtype: DType,
    /// The most sequences that run together, from 1 to 1,024. 1 by default.
    pub max_batch: usize,
    /// The tokens that the cache holds for all sequences together. By default, and at least, one context.
    pub cache_tokens: usize,
    /// The most tokens in one step, which is how prompts are cut into chunks. By default it suits the back end.
    pub step_tokens: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self { quantize: None, context: None, kv_dtype: DType::BF16, max_batch: 1, cache_tokens: 0, step_tokens: None }
    }
}

/// The options, checked and with their defaults filled in.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub context: usize,
    pub kv_dtype: DType,
    pub max_batch: usize,
    pub step_tokens: usize,
    /// For layers that see all keys, and for those with a window.
    pub pages: [usize; 2],
}

impl Sizes {
    pub fn new(options: &Options, config: &Config, backend: &str) -> Result<Self> {
        let &Options { kv_dtype, max_batch, .. } = options;
        let (context, most) = (options.context.unwrap_or(config.max_context.min(8192)), config.max_context);
        require!(Invalid, (2..=most).contains(&context), "the context is {context}, but this model allows 2 to {most}");
        require!(Invalid, (1..=1024).contains(&max_batch), "the batch is {max_batch}, expected 1 to 1024");
        let float = matches!(kv_dtype, DType::F32 | DType::F16 | DType::BF16 | DType::E4M3 | DType::E5M2);
        require!(Invalid, float, "the cache's dtype is {kv_dtype}, expected a float");
        // Long chunks give each expert enough tokens to keep a GPU busy. On a CPU they only cost memory.
        let step_tokens = options.step_tokens.unwrap_or(if backend == "cpu" { 512 } else { 4096 });
        require!(Invalid, (1..=65_536).contains(&step_tokens), "a step has {step_tokens} tokens, expected 1 to 65536");
        let step_tokens = step_tokens.min(context * max_batch).max(max_batch);

        // Each sequence may leave its last page part empty.
        let whole =
            (options.cache_tokens.max(context).div_ceil(PAGE) + max_batch - 1).min(max_batch * context.div_ceil(PAGE));
        // A sequence holds its window and its share of a step, which each may start and end within a page.
        let windowed = config.window.map_or(0, |window| (max_batch * (window + 2 * PAGE) + step_tokens).div_ceil(PAGE));
        Ok(Self { context, kv_dtype, max_batch, step_tokens, pages: [whole, windowed.min(whole)] })
    }

    pub fn activations(&self) -> DType {
        if self.kv_dtype.size() == 1 { DType::BF16 } else { self.kv_dtype }
    }
}
